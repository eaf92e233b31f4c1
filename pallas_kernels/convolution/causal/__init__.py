"""Causal depthwise convolution of packed sequences, with a carried state."""
