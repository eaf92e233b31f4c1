"""Filling the padding of an array in place."""
