"""Forms a Householder reflection H = I - tau v vᴴ."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from pallas_kernels import team
from pallas_kernels.linalg import scaling
from pallas_kernels.team import Complex, Member, Value


class Reflection(NamedTuple):
    """Hᴴ clears all of a vector but one entry. v is that vector, with `pivot` for that entry."""

    remainder: Value  # What the entry becomes, which is real.
    pivot: Value
    tau: Value
    weight: Value  # 2 / |v|², which is tau if the vector is real.


def headroom(dtype: np.dtype, longest_side: int) -> float:
    """`scaling.headroom`, for a matrix that will be reflected.

    A complex one gets less, or the small part of a tau could be subnormal, which CPUs flush.
    """
    spare = np.finfo(dtype).nmant // 2 if team.is_complex(dtype) else 0
    return scaling.headroom(dtype, longest_side) / 2.0**spare


def form(member: Member, norm_squared: Value, entry: Value) -> Reflection:
    """For a vector of this norm, and the entry that is to remain."""
    info, reciprocal = np.finfo(norm_squared.dtype), member.reciprocal
    inverse = member.rsqrt(norm_squared)
    norm = norm_squared * inverse
    norm += 0.5 * inverse * (norm_squared - norm * norm)  # H is only as unitary as this is exact.
    remainder = jnp.where(team.real_part(entry) < 0, norm, -norm)
    pivot = entry - remainder
    tau = weight = reciprocal(-remainder * team.real_part(pivot))
    if isinstance(entry, Complex):
        tau = pivot * reciprocal(team.abs_squared(pivot)) * reciprocal(-remainder)
    # A smaller vector's norm has lost digits to underflow, so that vector is dropped.
    reflects = norm_squared > float(info.tiny) / float(info.eps)
    remainder, tau, weight = team.select(reflects, (remainder, tau, weight), 0)
    return Reflection(remainder, entry - remainder, tau, weight)
