"""What config.json says about a model. Reads no weights."""
