"""The boundaries that repeat the data, for kernels that apply them as they load."""

import jax.numpy as jnp

from pallas_kernels import team
from pallas_kernels.filtering.problem import REPEATING, Axis
from pallas_kernels.team import Value


def source_position(position: Value, size: int, low: int, high: int, boundary: str) -> Value:
    """Where an axis extended by `low` and `high` gets its value. Outside it, that is the fill."""
    if max(low, high) <= 0 or boundary not in REPEATING:
        return position
    if boundary == "nearest" or size == 1:
        return jnp.minimum(jnp.maximum(position, 0), size - 1)
    overhangs_far = max(low, high) >= size  # Rare, and only then worth a division.
    if boundary == "wrap":
        if overhangs_far:
            return team.divide(position + team.round_up(max(low, 0), size), size)[1]
        wrapped = jnp.where(position < size, position, position - size)
        return jnp.where(position < 0, position + size, wrapped)
    edge_repeats = int(boundary == "reflect")
    period = 2 * (size - 1 + edge_repeats)
    position = jnp.maximum(position, -edge_repeats - position)
    if overhangs_far:
        position = team.divide(position, period)[1]
    return jnp.minimum(position, period - edge_repeats - position)


def locate(axis: Axis, position: Value) -> tuple[Value, Value]:
    """Where an axis's extension has its value, and whether it has one and not the fill."""
    position = source_position(position, axis.size, axis.low, axis.high, axis.boundary)
    if axis.extended and not axis.repeats_data:
        return position, team.in_range(position, axis.size)
    # What overhangs the extension reaches no output, so any element will do, and needs no mask.
    return jnp.minimum(jnp.maximum(position, 0), axis.size - 1), jnp.ones_like(position, bool)
