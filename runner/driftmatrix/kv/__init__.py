"""KV caches in memory and in files."""
