"""The factorisations that take a fixed number of steps, and the solves that rest on them."""
