"""Is it rounding or a bug, and where?"""
