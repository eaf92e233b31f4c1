"""Factorises a matrix in scratch a panel at a time: a few columns, which a crew holds in registers.

Shared memory's bandwidth is the limit, so each pass over the rest of the matrix applies a whole
panel. In a pass the threads take a column each, and in a panel they take rows.

`plan` seats the crews and `crew` is a thread's view. `moving` reads and writes the batch, and
`passes` has the two inner loops. The other files are algorithms, which the kernels put together.
"""
