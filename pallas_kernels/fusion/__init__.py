"""The kernel of `fused_vmap`, in which each thread runs a compiled function on its own sample."""
