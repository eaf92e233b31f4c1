"""Clusters: teams that run at the same time, and send values into each other's shared memory."""
