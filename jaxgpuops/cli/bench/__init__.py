"""`jaxgpuops bench`: its rows, and how they are measured."""
