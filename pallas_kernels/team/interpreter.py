"""Runs a body on any backend, under Pallas's interpreter, and is strict about it.

Teams run in turn, and a team's threads in lockstep. Outputs, and each team's scratch, start as
poison (NaN for floats). An access that is out of bounds or misaligned is a fault, which poisons
every output. Lockstep hides a missing barrier; only the GPU's race checker finds those.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.team.indexing import divide
from pallas_kernels.team.lockstep import LockstepMember, integers
from pallas_kernels.team.member import Buffer, Offsets, State
from pallas_kernels.team.policy import TeamPolicy, allocations, lane_count, rank_type
from pallas_kernels.team.values import Complex, Value, is_complex, select

# Whether a fault in any kernel also raises an error with its buffer and index. That takes a host
# callback, which can't be cached, so it is for tests and debugging. Set it before tracing.
raise_on_fault = False

_NO_FAULT = np.iinfo(np.int64).min


def _poison(size: int, dtype: Any) -> jax.Array:
    return jnp.full(size, np.nan if jnp.issubdtype(dtype, np.inexact) else 85, dtype)


@dataclasses.dataclass(kw_only=True)
class InterpretedMember(LockstepMember):
    fault: Any  # A ref to the first bad access: its number among `accesses`, and its index.
    accesses: list[tuple[str, int]]  # The name and size of the buffer in each that was traced.

    def _faulted(self) -> jax.Array:
        return self.fault[...][1] != _NO_FAULT

    def _locate(
        self, buffer: Buffer, index: Value, mask: Value, offsets: Offsets, width: int
    ) -> jax.Array:
        """Each element's place in the ref, or one past its end for none. Records faults."""
        index = jnp.broadcast_to(index, self.lane.shape).astype(np.int64)
        if isinstance(offsets, Sequence):
            offsets = integers(offsets)[:, None]
        if offsets is not None:
            index = index + offsets
        live = jnp.logical_and(self.active, True if mask is None else mask)
        bad = (index < 0) | (index >= buffer.size)
        if width > 1:
            place = self.arange(len(index), index.dtype) % width
            bad |= (index % width != place) | (
                index - place != jnp.repeat(index[::width], width, 0)
            )
        found = jnp.stack([len(self.accesses), jnp.where(live & bad, index, _NO_FAULT).max()])
        self.fault[...] = jnp.where(self._faulted(), self.fault[...], found)
        self.accesses.append((buffer.name, buffer.size))
        if buffer.start is not None:
            index = buffer.start + index * buffer.stride
        return jnp.where(live & ~bad, index, buffer.ref.size)

    def load(
        self,
        buffer: Buffer,
        index: Value,
        mask: Value = None,
        *,
        offsets: Offsets = None,
        width: int = 1,
    ) -> Value:
        index = self._locate(buffer, index, mask, offsets, width)
        value = buffer.ref[...].at[index].get(mode="clip", wrap_negative_indices=False)
        value = jnp.where(index < buffer.ref.size, value, np.zeros((), buffer.dtype))
        return Complex(value.real, value.imag) if is_complex(buffer.dtype) else value

    def store(
        self,
        buffer: Buffer,
        index: Value,
        value: Value,
        mask: Value = None,
        *,
        offsets: Offsets = None,
        width: int = 1,
    ) -> None:
        if isinstance(value, Complex):
            value = lax.complex(*jnp.broadcast_arrays(value.real, value.imag))
        if value.dtype != buffer.dtype:
            raise TypeError(f"{buffer.name} holds {buffer.dtype}; convert the {value.dtype} value.")
        index = self._locate(buffer, index, mask, offsets, width)
        places = buffer.ref[...].at[index]
        buffer.ref[...] = places.set(value, mode="drop", wrap_negative_indices=False)

    def barrier(self) -> None:
        """Threads in lockstep are always together."""

    def release_scratch(self) -> None:
        for buffer in self.allocated.values():
            buffer.ref[...] = _poison(buffer.ref.size, buffer.dtype)

    def team_any(self, flag: Value) -> Value:
        in_teams = self._in_every_thread(flag).reshape(-1, self.lanes)
        return jnp.repeat(in_teams.any(1), self.lanes)

    def while_loop(
        self, condition: Callable[[State], Value], body: Callable[[State], State], state: State
    ) -> State:
        def with_condition(state: State) -> tuple[Value, State]:
            # A fault ends every loop, since one that reads past an array may never stop.
            return self._in_every_thread((self.active & condition(state) & ~self._faulted(), state))

        def step(carry: tuple[Value, State]) -> tuple[Value, State]:
            going, state = carry
            with self._only_where(going):
                return with_condition(select(going, body(state), state))

        return lax.while_loop(lambda carry: carry[0].any(), step, with_condition(state))[1]

    def when(self, condition: Value, body: Callable[[State], State], state: State) -> State:
        # A loop of at most one turn: XLA copies every buffer that passes through a cond.
        return self.while_loop(
            lambda carry: carry[0],
            lambda carry: (False, body(carry[1])),
            (condition, state),
        )[1]


def _raise_fault(accesses: Sequence[tuple[str, int]], fault: Any) -> None:
    # In words, because a callback's thread may have 64-bit types off.
    number, index = np.asarray(fault).view(np.int64).ravel().tolist()
    name, size = accesses[number]
    if 0 <= index < size:
        raise IndexError(f"Access to {name}[{index}] is misaligned for its width.")
    raise IndexError(
        f"Access to {name}[{index}] is out of bounds: its size is {size}. Mask that access."
    )


def run(
    body: Callable[..., None],
    policy: TeamPolicy,
    inputs: Mapping[str, jax.Array],
    updated: Mapping[str, jax.Array],
    outputs: Mapping[str, jax.ShapeDtypeStruct],
    name: str,
    raises: bool,
    member_type: Callable[..., InterpretedMember] = InterpretedMember,
    cluster_size: int = 1,
) -> list[jax.Array]:
    """See `launch`; here every array is flat. All of a cluster's teams are in lockstep."""
    allocated = {**allocations(policy, 0), **allocations(policy, 1)}
    arrays = {
        **inputs,
        **updated,
        **{key: _poison(s.size, s.dtype) for key, s in outputs.items()},
        **{key: _poison(cluster_size * s.size, s.dtype) for key, s in allocated.items()},
    }
    # The interpreter can't create a complex output, so everything is an input aliased to one.
    operands, accesses = [*arrays.values(), jnp.full(2, _NO_FAULT)], list[tuple[str, int]]()

    def kernel(*all_refs: Any) -> None:
        *own, fault = all_refs[len(operands) :]
        refs = dict(zip(arrays, own, strict=True))
        buffers = {
            key: Buffer(key, ref.size, np.dtype(ref.dtype), ref) for key, ref in refs.items()
        }
        scratch = {key: buffers.pop(key) for key in policy.scratch}
        lane = lax.iota(np.int32, cluster_size * lane_count(policy))
        if cluster_size > 1:
            rank, lane = divide(lane, lane_count(policy))
            scratch = {k: scratch[k].part(rank * s.size, s.size) for k, s in allocated.items()}

        @pl.loop(*np.array([0, policy.league_size // cluster_size], rank_type(policy)))
        def _(cluster: jax.Array) -> None:
            member = member_type(
                policy=policy,
                league_rank=cluster * cluster_size + rank if cluster_size > 1 else cluster,
                lane=lane,
                allocated=scratch,
                fault=fault,
                accesses=accesses,
            )
            member.release_scratch()
            body(member, **buffers)

    *values, fault = pl.pallas_call(
        kernel,
        out_shape=[jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands],
        input_output_aliases={i: i for i in range(len(operands))},
        interpret=True,
        name=f"{name}_interpreted",
    )(*operands)
    final, faulted = dict(zip(arrays, values, strict=True)), fault[1] != _NO_FAULT
    if raises:
        report = functools.partial(_raise_fault, accesses)
        words = lax.bitcast_convert_type(fault, np.int32)
        lax.cond(faulted, lambda: jax.debug.callback(report, words), lambda: None)
    results = [final[key] for key in (*updated, *outputs)]
    return [jnp.where(faulted, _poison(x.size, x.dtype), x) for x in results]
