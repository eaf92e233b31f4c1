"""The primitives of rank filters and morphology."""
