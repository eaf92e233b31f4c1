"""What all factorisations of small matrices share, and then a folder or a file for each.

A tiny matrix gets one thread, and stays in its registers: see `routines`. A larger one gets a crew
of threads, and a place in their team's scratch: see `panels`. Both use `scaling`.
"""
