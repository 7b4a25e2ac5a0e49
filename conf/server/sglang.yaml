name: sglang
