"""The crews' singular value decomposition, by Golub and Kahan's method, and what is built on it.

`decomposition` runs `bidiagonal` and then `iteration`, or `bisection` for the values alone. It
leaves the factors in scratch, from where `svd`, `products` and `least_squares` write their results.
"""
