"""A matrix file and overrides, turned into typed, checked cells."""
