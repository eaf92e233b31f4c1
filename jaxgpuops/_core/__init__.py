"""What every operation shares: the primitive factory, the choice of implementation, explain."""
