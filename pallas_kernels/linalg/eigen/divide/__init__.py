"""A tridiagonal matrix's eigenpairs, by Cuppen's divide and conquer, as Gu and Eisenstat made it.

Every coupling is torn out, and then put back in a `tree` of merges. A merge solves D + rho z zᵀ,
whose vectors U are z / (D - λ), so a few numbers for each row describe it. `merges` goes up the
tree and finds those and the values, with `secular` for the roots. It forms no matrix. `vectors`
then goes down the tree and multiplies the matrices U, but only for the columns that are wanted.
"""
