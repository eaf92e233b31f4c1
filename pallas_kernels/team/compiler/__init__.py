"""Takes a user's body, traced for one lane, to the team layer that our own kernels run on.

`translate` turns its jaxpr into a `program`, `divergence` checks that it can't hang, and `execute`
runs it on a Member of either backend.
"""
