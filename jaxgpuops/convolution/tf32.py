"""Keeps cuDNN's float32 weight gradient from cutting its factors to TF32.

Cutting makes products 7e-4 too small, and turns some NaNs into infinities. The other passes round.
"""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgpuops._core.choice import Setting
from jaxgpuops.convolution.layer import Layer

# Under either of these, products in full float32 cost about as much as rounded copies.
FEWEST_PRODUCTS = 2**21
FEWEST_DENSE_WEIGHTS = 64  # At a tap.


def may_have_tf32(setting: Setting) -> bool:
    device = None if setting.exporting else setting.device
    return setting.platform == "cuda" and (device is None or device.capability >= (8, 0))


def may_be_cut(role: str, layer: Layer, dtype: np.dtype) -> bool:
    is_depthwise = layer.inputs * layer.outputs == 1
    allowed = dtype == np.float32 and lax.Precision.HIGHEST not in layer.precision
    return role == "w" and allowed and not (is_depthwise or layer.is_channels_first_product)


def is_worth_copies(layer: Layer, arrays: Mapping[str, Any]) -> bool:
    if layer.groups == 1 and layer.inputs * layer.outputs < FEWEST_DENSE_WEIGHTS:
        return False
    products = math.prod((*arrays["y"].shape, *layer.core_shape("w")[1:]))
    return not isinstance(products, int) or products >= FEWEST_PRODUCTS  # It may be symbolic.


def _rounded(x: jax.Array) -> jax.Array:
    return jnp.where(jnp.isnan(x), np.float32(np.nan), lax.reduce_precision(x, 8, 10))


def with_nothing_to_cut(
    layer: Layer, arrays: dict[str, jax.Array]
) -> tuple[Layer, dict[str, jax.Array]]:
    if is_worth_copies(layer, arrays):
        return layer, jax.tree.map(_rounded, arrays)
    return layer._replace(precision=(lax.Precision.HIGHEST,) * 2), arrays
