"""Factorisations of one small matrix, for one thread to run in its registers.

Each is plain JAX with static indices, which `team/compiler/` translates like any other function.
They work on whole rows and blocks, since the time to compile follows the count of operations.
`primitives.py` puts them in place of JAX's primitives, for the sizes that `limits.py` allows.
"""
