"""Householder reduction of a large matrix, whose rows are dealt out to the teams of a cluster.

`plan` says where the rows are, `passes` goes over them, and `reduction` has the algorithm.
"""
