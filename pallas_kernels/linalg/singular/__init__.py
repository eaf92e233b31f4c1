"""The crews' singular value decomposition, by Golub and Kahan's method, and what is built on it.

`decomposition` runs `bidiagonal` and then `iteration`, and leaves the factors in scratch. The
kernels in `svd`, `products` and `least_squares` each write their results from there.
"""
