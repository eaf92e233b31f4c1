"""How one thread runs a primitive that the compiler doesn't know, by the primitive's name.

Each is a function in plain JAX of the primitive's operands and params. Ours add their own.
"""

from collections.abc import Callable
from typing import Any

from pallas_kernels.linalg.routines.primitives import JAX_ROUTINES

ROUTINES: dict[str, Callable[..., Any]] = dict(JAX_ROUTINES)
