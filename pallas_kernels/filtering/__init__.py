"""One filter along any axes: the tiled kernel, the global kernel, and their plans."""
