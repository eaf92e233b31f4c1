"""Correlation with a few weights at known places in a box."""
