"""Rank filters and morphology: each result is one element of its window."""
