"""Runs JAX's own convolutions and linear algebra, in anyone's function, on our kernels."""
