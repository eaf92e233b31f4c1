"""`conv_general_dilated`: lax's interface, rearranged into a layer."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jaxgpuops._core import compat, eager, narrowing, sharding
from jaxgpuops._core.arguments import as_array, as_result_type, has_arithmetic, product_type
from jaxgpuops._core.choice import Implementation, check_implementation
from jaxgpuops.convolution import arguments
from jaxgpuops.convolution.api import apply
from jaxgpuops.convolution.layer import Layer


@eager.cached(lhs=eager.factor, rhs=eager.factor)
@narrowing.checked_products("lhs", "rhs", requested="preferred_element_type")
def conv_general_dilated(
    lhs: Any,
    rhs: Any,
    window_strides: Sequence[int],
    padding: str | Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: Any = None,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: Any = None,
    *,
    implementation: Implementation = "auto",
) -> jax.Array:
    """A replacement for `jax.lax.conv_general_dilated`, with its arguments and its results.

    Channels-last data is fastest: any other layout costs a transposition each way.
    `implementation` is "auto", "pallas", "interpret" or "reference".
    """
    check_implementation(implementation)
    lhs, rhs = as_array("lhs", lhs), as_array("rhs", rhs)
    numbers = _dimension_numbers(lhs, rhs, dimension_numbers)
    x_order, w_order, y_order = ([first, *spatial, second] for first, second, *spatial in numbers)
    if obstacle := _only_for_lax(lhs, rhs, x_order, batch_group_count, preferred_element_type):
        if implementation not in ("auto", "reference"):
            raise ValueError(
                f'conv_general_dilated can\'t use implementation="{implementation}": {obstacle}. '
                'Use implementation="auto".'
            )
        geometry = window_strides, padding, lhs_dilation, rhs_dilation, numbers
        options = feature_group_count, batch_group_count, precision, preferred_element_type
        return lax.conv_general_dilated(lhs, rhs, *geometry, *options, out_sharding=out_sharding)

    x, w, rank = lhs.transpose(x_order), rhs.transpose(w_order), lhs.ndim - 2
    x, groups = _in_groups(x, w, feature_group_count, batch_group_count)
    spreads, dilations = (
        arguments.for_each_axis(name, 1 if value is None else value, rank)
        for name, value in (("lhs_dilation", lhs_dilation), ("rhs_dilation", rhs_dilation))
    )
    if isinstance(padding, str) and any(spread > 1 for spread in spreads):
        raise ValueError(
            f"padding={padding!r} has no meaning with lhs_dilation={lhs_dilation!r}; give a "
            "(low, high) pair for each spatial axis, or use conv_transpose."
        )
    axes = arguments.spatial_axes(
        x.shape[1:-1],
        w.shape[1:-1],
        arguments.for_each_axis("window_strides", window_strides, rank),
        arguments.as_padding(padding, rank, ("VALID", "SAME", "SAME_LOWER")),
        dilations,
        spreads,
    )
    layer = Layer(axes, groups, w.shape[-1], len(w) // groups, arguments.as_precision(precision))
    dtype = product_type({"lhs": lhs, "rhs": rhs}, preferred_element_type)
    y = apply("y", layer, dtype, implementation, x, w)
    if preferred_element_type is None and all(jax.typeof(a).weak_type for a in (lhs, rhs)):
        y = compat.weakly_typed(y)
    y = y.transpose(np.argsort(y_order).tolist())
    return y if out_sharding is None else jax.reshard(y, out_sharding)


def _dimension_numbers(lhs: jax.Array, rhs: jax.Array, given: Any) -> lax.ConvDimensionNumbers:
    if lhs.ndim != rhs.ndim or lhs.ndim < 2:
        raise ValueError(
            f"lhs has shape {lhs.shape} and rhs has {rhs.shape}; give each two axes for its batch "
            "or its channels, and the same number of spatial ones."
        )
    try:
        numbers = lax.conv_dimension_numbers(lhs.shape, rhs.shape, given)
        if all(sorted(spec) == list(range(lhs.ndim)) for spec in numbers):
            return numbers
    except (TypeError, ValueError):
        pass
    raise ValueError(
        f"dimension_numbers={given!r} does not name each of the {lhs.ndim} axes of lhs, rhs and "
        'the result once; use three strings such as ("NHWC", "HWIO", "NHWC").'
    )


def _only_for_lax(
    lhs: jax.Array, rhs: jax.Array, order: list[int], batches: Any, preferred: Any
) -> str | None:
    """Why a layer can't describe these operands, if it can't."""
    if not has_arithmetic(lhs.dtype) or not has_arithmetic(rhs.dtype):
        return f"the kernels don't multiply {lhs.dtype} by {rhs.dtype}"
    if preferred is not None and not has_arithmetic(dtype := as_result_type(preferred)):
        return f"the kernels don't store {dtype}"
    fixed = [lhs.shape[axis] for axis in (order[1:] if batches == 1 else order)]
    if not arguments.has_fixed_sizes((*fixed, *rhs.shape)):
        return "the kernel needs fixed sizes, not symbolic ones"
    return None


def _in_groups(x: jax.Array, w: jax.Array, features: Any, batches: Any) -> tuple[jax.Array, int]:
    """The data, with any groups of its batch moved into its channels, and the number of groups."""
    features = arguments.as_count("feature_group_count", features)
    batches = arguments.as_count("batch_group_count", batches)
    (batch, *sizes, channels), groups = x.shape, features * batches
    if features > 1 and batches > 1:
        raise ValueError(
            f"feature_group_count={features} and batch_group_count={batches} both make groups; "
            "set one of them to 1."
        )
    if channels != features * w.shape[-1]:
        raise ValueError(
            f"lhs has {channels} channels, which feature_group_count={features} doesn't divide "
            f"into groups of {w.shape[-1]}, rhs's inputs; check these and dimension_numbers."
        )
    count = f"{'batch' if batches > 1 else 'feature'}_group_count={groups}"
    if len(w) % groups:
        raise ValueError(f"{count} doesn't divide rhs's {len(w)} outputs; use a count that does.")
    if batches == 1:
        return x, groups
    if batch % batches:
        raise ValueError(f"{count} doesn't divide lhs's batch of {batch}; use a count that does.")

    def into_channels(x: jax.Array) -> jax.Array:
        x = jnp.moveaxis(x.reshape(batches, batch // batches, *sizes, channels), 0, -2)
        return x.reshape(batch // batches, *sizes, batches * channels)

    return sharding.call_with_auto_axes(into_channels, 1, x), groups
