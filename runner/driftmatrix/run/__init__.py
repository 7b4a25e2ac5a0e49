"""Runs cells: the worker process, reuse of reference work, and each cell's record."""
