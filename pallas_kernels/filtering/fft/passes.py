"""A team's Fourier transform and its inverse. `transform.py` defines the terms."""

import itertools

import numpy as np

from pallas_kernels import team
from pallas_kernels.filtering.fft.transform import (
    Pass,
    Radix,
    Transform,
    bit_reversed,
    bits_of,
    root,
)
from pallas_kernels.team import Buffer, Butterflies, Complex, Member


def forward(
    member: Member, transform: Transform, roots: Buffer, points: Complex, waits: bool = False
) -> Complex:
    """From a thread's points of the first pass to its points of the last.

    It must `wait` if it follows another forward transform, which some warps may still be reading.
    """
    for number, step in enumerate(transform.passes):
        if number == 1 and waits:
            member.barrier()
        if number:
            points = _exchange(member, transform, points, transform.passes[number - 1], step)
        for radix in step.radices:
            points = member.butterflies(points, _to_bit_reversed(radix, transform.points))
        if step.radices[-1].rest > 1:
            points = points * _twiddles(member, transform, roots, number)
    return points


def inverse(member: Member, transform: Transform, roots: Buffer, points: Complex) -> Complex:
    """Undoes `forward`, but for the transform's `scale`."""
    for number, step in reversed(list(enumerate(transform.passes))):
        if step.radices[-1].rest > 1:
            points = points * team.conjugate(_twiddles(member, transform, roots, number))
        for radix in step.radices:
            points = member.butterflies(points, _from_bit_reversed(radix, transform.points))
            if radix.shift:
                turns = -radix.shift * radix.digits(transform.points) / radix.size
                points = points * member.complex_constants(root(turns), transform.dtype)
        if number:
            points = _exchange(member, transform, points, step, transform.passes[number - 1])
    return points


def _level(radix: Radix, points: int, distance: int, roots: np.ndarray) -> Butterflies:
    """`roots` has one for each place in the transform."""
    digits = radix.digits(points)
    (first,) = np.nonzero(digits & distance == 0)
    return Butterflies(first, first + distance * radix.stride, roots[digits[first]])


def _to_bit_reversed(radix: Radix, points: int) -> list[Butterflies]:
    """Each level settles one more low bit of the frequencies, and its roots depend on those."""
    frequencies = bit_reversed(radix.size)
    return [
        _level(
            radix, points, radix.size // (2 * n), root((frequencies % n + radix.shift) / (2 * n))
        )
        for n in (1 << bit for bit in range(bits_of(radix.size)))
    ]


def _from_bit_reversed(radix: Radix, points: int) -> list[Butterflies]:
    places = np.arange(radix.size)
    return [
        _level(radix, points, n, root(-(places % n) / (2 * n)))
        for n in (1 << bit for bit in range(bits_of(radix.size)))
    ]


def _twiddles(member: Member, transform: Transform, roots: Buffer, number: int) -> Complex:
    """For each of a thread's points, between a pass and the next along the same axis."""
    tables = [step.radices[-1].twiddles for step in transform.passes]
    start = [0, *itertools.accumulate(table.size for table in tables)][number]
    step = transform.passes[number]
    radix = step.radices[-1]
    column = (member.team_rank >> (step.low - bits_of(radix.rest))) & (radix.rest - 1)
    factors = member.load(roots, start + column, offsets=range(0, tables[number].size, radix.rest))
    frequencies = bit_reversed(radix.size)[radix.digits(transform.points)]
    coarse, fine = np.divmod(frequencies, radix.fine)
    twiddles = member.take(factors, fine.tolist())
    if radix.fine == radix.size:
        return twiddles
    return twiddles * member.take(factors, (radix.fine + coarse).tolist())


def _exchange(
    member: Member, transform: Transform, points: Complex, old: Pass, new: Pass
) -> Complex:
    """A thread overwrites only what it read itself, so one barrier is enough."""
    shared = member.scratch["points"]
    index, offsets = map(transform.padded, transform.places(old, member.team_rank))
    member.store(shared, index, points, offsets=offsets.tolist())
    # Points stay among the threads that agree in all the bits above both passes.
    if 1 << max(old.low, new.low) <= team.WARP_SIZE:
        member.warp_barrier()
    else:
        member.barrier()
    index, offsets = map(transform.padded, transform.places(new, member.team_rank))
    return member.load(shared, index, offsets=offsets.tolist())
