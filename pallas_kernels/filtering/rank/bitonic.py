"""A team's bitonic sort of tagged keys in scratch. Its code is the same for any length."""

import jax.numpy as jnp
import numpy as np

from pallas_kernels import team
from pallas_kernels.team import Buffer, Member, Value

TRIP_BITS = 3  # A thread takes 2^3 elements into registers, and so does three stages in one trip.
HELD = 1 << TRIP_BITS
SWIZZLED = 32  # Each aligned group of so many elements is permuted within itself.

_INDEX = np.dtype(np.int32)


def swizzled(index: Value) -> Value:
    """Where an element lies, so that a warp's accesses meet different banks in every trip."""
    return index ^ ((index >> TRIP_BITS) & (SWIZZLED - 1))


def trips(length: int) -> int:
    return sum(team.ceil_div(level, TRIP_BITS) for level in range(1, length.bit_length()))


def _exchange(member: Member, bit: int, active: Value, descending: Value, held: Value) -> Value:
    """Orders each pair of held elements whose numbers differ in this bit."""
    lower = [i for i in range(HELD) if not i >> bit & 1]
    upper = [i | 1 << bit for i in lower]
    a, b = ([member.take(x, side) for x in held] for side in (lower, upper))
    swaps = active & ((a[0] > b[0]) ^ member.take(descending, lower))
    halves = map(member.concatenate, team.select(swaps, b, a), team.select(swaps, a, b))
    return [member.take(x, np.argsort(lower + upper).tolist()) for x in halves]


def sort(member: Member, keys: Buffer, tags: Buffer) -> None:
    """The length is a power of two. Afterwards the i-th lowest is at `swizzled(i)`."""
    bits = keys.size.bit_length() - 1

    def trip(level: Value, lowest: Value) -> None:
        """The stages for bits `lowest` and up, in the merge of runs of 2^level."""
        base = jnp.minimum(lowest, bits - TRIP_BITS)

        def in_registers(group: Value) -> None:
            first = (group >> base << (base + TRIP_BITS)) | (group & ((1 << base) - 1))
            indices = first | (member.arange(HELD, _INDEX) << base)
            descending, places = indices & (1 << level) != 0, swizzled(indices)
            held = [member.load(buffer, 0, offsets=places) for buffer in (keys, tags)]
            for bit in reversed(range(TRIP_BITS)):
                active = (lowest <= base + bit) & (base + bit < level)
                held = _exchange(member, bit, active, descending, held)
            for buffer, values in zip((keys, tags), held, strict=True):
                member.store(buffer, 0, values, offsets=places)

        member.team_range(keys.size // HELD, in_registers)
        member.barrier()

    def merge(level: Value, _: None) -> None:
        count = team.ceil_div(level, TRIP_BITS)
        member.loop(0, count, 1, lambda i, _: trip(level, (count - 1 - i) * TRIP_BITS), None)

    member.loop(1, member.opaque(bits + 1), 1, merge, None)
