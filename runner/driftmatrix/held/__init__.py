"""The caller's side of `driftmatrix.check`. Nothing here imports transformers or changes torch's settings."""
