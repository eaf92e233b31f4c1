"""Seeded random cases, each checked against NumPy or SciPy: `python -m tests.fuzz`."""
