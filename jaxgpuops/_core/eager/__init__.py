"""Makes a repeated eager call one dispatch of a compiled program."""

from jaxgpuops._core.eager.calls import array, cached, counts, factor, static, tree

__all__ = ["array", "cached", "counts", "factor", "static", "tree"]
