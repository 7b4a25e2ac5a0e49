"""Planted faults and their score."""
