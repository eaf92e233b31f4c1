"""The FFT kernel for a filter of one piece, whose spectrum a launch of its own makes first.

A team transforms an overlapping tile of the data, multiplies it by the spectrum, transforms it
back, and writes the outputs that nothing wrapped around to.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels import team
from pallas_kernels.filtering.fft import jobs, passes, staging
from pallas_kernels.filtering.fft.tiling import Tiling
from pallas_kernels.filtering.fft.transform import PACKED_SHIFT, root
from pallas_kernels.team import Buffer, Member, Value


def spectra_of(tiling: Tiling, target: team.Target, filter: jax.Array) -> jax.Array:
    """What to multiply the data's spectra by, scale and all."""
    transform, count = tiling.transform, math.prod(tiling.spectra)

    def job(member: Member, number: Value, filter: Buffer, roots: Buffer, out: Buffer) -> None:
        place = team.unravel(number, tiling.spectra)
        origin = [index * size for index, size in zip(place, tiling.tile, strict=True)]
        points = staging.load_filter(member, tiling, filter, origin, [0] * len(origin))
        spectrum = team.conjugate(passes.forward(member, transform, roots, points, waits=True))
        own = staging.in_spectrum(member, transform, number)
        member.store(out, value=spectrum * transform.scale, **own)

    policy = team.TeamPolicy(count, transform.team_size, scratch=transform.scratch)
    out = jax.ShapeDtypeStruct((tiling.spectra_size,), transform.dtype)
    return jobs.launch(job, policy, tiling, target, "correlate_spectrum", {"filter": filter}, out)


def spectra_in_lax(tiling: Tiling, filter: jax.Array) -> jax.Array:
    """What `spectra_of` gives, for code that doesn't yet know where it will run."""
    problem, transform, rank = tiling.problem, tiling.transform, len(tiling.lengths)
    filter = filter.reshape(problem.filter_shape).astype(problem.sum_type).conj()
    sizes = list(zip(problem.filter_shape, tiling.spectra, tiling.lengths, strict=True))
    filter = jnp.pad(filter, [(0, (count * length - n) * (n > 1)) for n, count, length in sizes])
    filter = jnp.broadcast_to(filter, [count * length for _, count, length in sizes])
    tiles = filter.reshape([n for _, *both in sizes for n in both])
    tiles = tiles.transpose(*range(0, 2 * rank, 2), *range(1, 2 * rank, 2))
    if (packed := transform.packed) is not None:
        half = transform.shape[packed]
        twist = root(PACKED_SHIFT * np.arange(half) / half).astype(transform.dtype)
        tiles = lax.complex(*jnp.split(tiles, 2, rank + packed))
        tiles *= twist.reshape([half if a == rank + packed else 1 for a in range(2 * rank)])
    spectra = jnp.fft.fftn(tiles, axes=[rank + axis for axis in transform.axes])
    spectra = spectra.reshape(-1, transform.size)[:, transform.stored_frequencies]
    return spectra.conj().ravel() * transform.scale


def correlate(
    tiling: Tiling, target: team.Target, data: jax.Array, spectra: jax.Array, fill: Any
) -> jax.Array:
    problem, transform = tiling.problem, tiling.transform

    def job(
        member: Member, number: Value, data: Buffer, spectra: Buffer, roots: Buffer, out: Buffer
    ) -> None:
        origin = staging.tile_origin(tiling, number)
        place = [
            team.divide(start, size)[0] if axis.paired else 0
            for axis, start, size in zip(problem.axes, origin, tiling.tile, strict=True)
        ]
        own = staging.in_spectrum(
            member, transform, team.flat_index(place, team.strides_of(tiling.spectra))
        )
        points = staging.load_data(member, tiling, data, fill, origin, [0] * len(origin))
        points = passes.forward(member, transform, roots, points) * member.load(spectra, **own)
        points = passes.inverse(member, transform, roots, points)
        staging.store_tile(member, tiling, points, out, 0, origin)

    inputs = {"data": data, "spectra": spectra}
    out = jax.ShapeDtypeStruct(problem.result_shape, problem.result_type)
    return jobs.launch(job, tiling.policy, tiling, target, "correlate_fused_fft", inputs, out)
