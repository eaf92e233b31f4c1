"""What all factorisations of small matrices share, and then a folder for each.

A tiny matrix gets one thread, and stays in its registers: see `thread` and `routines`. A
larger one gets a crew of threads, and a slot in their team's scratch: see `layout` and `crew`, and
then `reading`, `products`, `reflections` and `writing`. Both use `scaling` and `unit_vectors`.
"""
