"""KV caches that other programs wrote, read into the one form that is judged."""

from driftmatrix.kv.dumps.declared import Declared
from driftmatrix.kv.dumps.opening import open_dump

__all__ = ["Declared", "open_dump"]
