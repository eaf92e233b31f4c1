"""Separable filters: a one-dimensional filter along each of several axes."""
