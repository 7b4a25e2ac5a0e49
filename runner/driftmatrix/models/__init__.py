"""Loading and precision: all knowledge of transformers' API."""
