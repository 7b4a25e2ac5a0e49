"""Prompt files and bundled passages, turned into requests."""
