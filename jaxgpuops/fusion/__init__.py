"""`fused_vmap`: a function of one sample, with its derivatives, as one kernel."""
