"""The kinds of evidence that a hypothesis is confirmed on. That of one module is in `operators/explaining.py`."""
