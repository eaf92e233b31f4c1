"""Linear algebra on batches of small matrices."""

from jaxgpuops.linalg.singular.api import lstsq, pinv, polar, svd, svdvals

__all__ = ["lstsq", "pinv", "polar", "svd", "svdvals"]
