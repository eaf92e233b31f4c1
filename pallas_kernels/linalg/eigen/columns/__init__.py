"""The eigensolver's crews, in which each thread keeps the same columns from start to end.

A matrix has a slot in its team's scratch: see `layout` and `crew`, and then `reading`, `products`
and `writing`.
"""
