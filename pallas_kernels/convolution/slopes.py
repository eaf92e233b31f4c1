"""What a kernel for the weights' gradient takes and gives besides, behind an activation.

It reads the cotangent and the activation's slopes, and multiplies them as it loads. It sums those
products for the bias's gradient, and may store them for the gradient in the data.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from pallas_kernels import team
from pallas_kernels.epilogue import Epilogue
from pallas_kernels.partial_sums import add_up


class Slopes(NamedTuple):
    values: Any  # Of the cotangent's shape and type.
    stores_products: bool

    def outputs(self, rows: int, channels: int, sum_type: np.dtype) -> dict[str, Any]:
        """The bias's partial sums, and perhaps the products."""
        bias = {"bias": jax.ShapeDtypeStruct((rows, channels), sum_type)}
        products = {"products": jax.ShapeDtypeStruct(self.values.shape, self.values.dtype)}
        return bias | products if self.stores_products else bias


def with_bias_added_up(outputs: Sequence[jax.Array], target: team.Target) -> list[jax.Array]:
    """What a kernel stored for `Slopes.outputs`, which is nothing without slopes."""
    sums = [add_up(x, Epilogue(x.dtype, x.dtype, len(x)), target) for x in outputs[:1]]
    return [*sums, *outputs[1:]]
