"""The singular value decomposition, and what is built on it."""
