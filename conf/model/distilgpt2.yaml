id: distilbert/distilgpt2
