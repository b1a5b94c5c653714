"""Rows: reading, merging and selecting them."""
