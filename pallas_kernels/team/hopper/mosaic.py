"""A `HopperMember` on the GPU: each call inlines instructions from `ptx.py`."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm, memref

from pallas_kernels import compat
from pallas_kernels.team import mosaic, ptx
from pallas_kernels.team.hopper import ptx as hopper_ptx
from pallas_kernels.team.hopper.member import HopperMember, Source
from pallas_kernels.team.hopper.tiles import MAP_BYTES, ROW_BYTES, Matrix, View
from pallas_kernels.team.member import Buffer
from pallas_kernels.team.mosaic import Registers, in_each_thread
from pallas_kernels.team.policy import WARPGROUP_SIZE
from pallas_kernels.team.values import Value

_WORD: mosaic.ResultType = None, np.dtype(np.int32)
_ADDRESS: mosaic.ResultType = None, np.dtype(np.int64)  # In global memory.


@dataclasses.dataclass(frozen=True)
class _AsView(mgpu.MemRefTransform):
    view: View

    def apply(self, ref: ir.Value) -> ir.Value:
        start, shape, strides, _ = dataclasses.astuple(self.view)
        layout = ir.StridedLayoutAttr.get(start, strides)
        viewed = ir.MemRefType.get(shape, ref.type.element_type, layout)
        return memref.reinterpret_cast(viewed, ref, [], [], [], [start], shape, strides)


def _issue(instruction: Callable[..., Any], *values: Value) -> None:
    in_each_thread(
        lambda *words: instruction(*(word for (word,) in words)), *mosaic.as_words(values)
    )


def _tensor_maps(views: Sequence[View], context: Any, ref: ir.Value) -> list[ir.Value]:
    pointers = (compat.tensor_map(context, ref, _AsView(v), v.box, ROW_BYTES) for v in views)
    return [llvm.ptrtoint(ptx.integer(64), pointer) for pointer in pointers]


def _copy(
    instruction: Callable[..., None], views: Sequence[View], *values: Value, **buffer: Any
) -> None:
    def emit(maps: list[ir.Value], which: Registers, *words: Registers) -> None:
        instruction(hopper_ptx.choose(maps, *which), *(word for (word,) in words))

    in_each_thread(
        emit, *mosaic.as_words(values), locate=functools.partial(_tensor_maps, views), **buffer
    )


def _update(emit: Callable[..., Registers], sums: Value, *values: Value) -> Value:
    return in_each_thread(
        lambda sums, *words: [emit(sums, *(word for (word,) in words))],
        sums,
        *mosaic.as_words(values),
        results=[(len(sums), sums.dtype)],
    )[0]


class MosaicHopperMember(HopperMember, mosaic.MosaicMember):
    def warp_rank(self) -> Value:
        return in_each_thread(
            lambda thread: [[hopper_ptx.warp_rank(*thread)]], self.team_rank, results=[_WORD]
        )[0]

    def address(self, name: str) -> Value:
        scratch = [self.scratch[name]]
        return in_each_thread(lambda base: [[base]], results=[_WORD], writes=scratch)[0]

    def typed(self, name: str, dtype: np.dtype) -> Buffer:
        buffer = self.scratch[name]
        return dataclasses.replace(buffer, size=buffer.size // dtype.itemsize, dtype=dtype)

    def round_to_tf32(self, x: Value) -> Value:
        return in_each_thread(
            lambda xs: [list(map(hopper_ptx.round_to_tf32, xs))], x, results=[(len(x), x.dtype)]
        )[0]

    def look_up(self, numbers: Sequence[int], index: Value) -> Value:
        if isinstance(index, int):
            return numbers[index]
        steps = set(np.diff(numbers).tolist()) or {0}
        if len(steps) == 1:
            return numbers[0] + steps.pop() * index
        return in_each_thread(
            lambda i: [[hopper_ptx.look_up(numbers, *i)]],
            *mosaic.as_words([index]),
            results=[_WORD],
        )[0]

    def create_barrier(self, barrier: Value, arrivals: int) -> None:
        _issue(functools.partial(hopper_ptx.create_barrier, arrivals=arrivals), barrier)

    def arrive(self, barrier: Value, mask: Value) -> None:
        in_each_thread(
            lambda at, on: hopper_ptx.arrive(*at, *on), *mosaic.as_words([barrier]), mask
        )

    def arrive_in_each_lane(self, barrier: Value) -> None:
        _issue(hopper_ptx.arrive_in_each_lane, barrier)

    def expect_bytes(self, barrier: Value, count: int) -> None:
        _issue(functools.partial(hopper_ptx.expect_bytes, count=count), barrier)

    def wait(self, barrier: Value, parity: Value) -> None:
        _issue(hopper_ptx.wait, barrier, parity)

    def meet(self, name: Value, warpgroups: int) -> None:
        _issue(functools.partial(hopper_ptx.meet, threads=warpgroups * WARPGROUP_SIZE), name)

    def publish_shared(self) -> None:
        _issue(hopper_ptx.publish_shared)

    def open_source(self, buffer: Buffer, views: Sequence[View]) -> Source:
        if buffer.dtype != np.float32:
            return Source(buffer, views)
        # Mosaic makes no map of that type, and its own are read-only, so each team edits a copy.
        room = self.scratch[f"{buffer.name}_maps"]
        (base,) = in_each_thread(lambda base: [[base]], results=[_ADDRESS], writes=[room])
        rounding_maps = base + room.start
        in_each_thread(
            lambda maps, target: hopper_ptx.copy_maps_as_tf32(maps, *target),
            rounding_maps,
            reads=[buffer],
            locate=functools.partial(_tensor_maps, views),
        )
        return Source(buffer, views, rounding_maps)

    def load_box(
        self, source: Source, which: Value, corner: Sequence[Value], address: Value, barrier: Value
    ) -> None:
        (buffer, views, rounding_maps), operands = source, (address, barrier, *corner)
        if rounding_maps is None:
            _copy(hopper_ptx.load_box, views, which, *operands, reads=[buffer])
            return
        in_each_thread(
            lambda *words: hopper_ptx.load_box(*(word for (word,) in words)),
            rounding_maps + which * MAP_BYTES,
            *mosaic.as_words(operands),
        )

    def store_box(
        self,
        buffer: Buffer,
        views: Sequence[View],
        which: Value,
        corner: Sequence[Value],
        address: Value,
    ) -> None:
        _copy(hopper_ptx.store_box, views, which, address, *corner, writes=[buffer])

    def finish_stores(self) -> None:
        _issue(hopper_ptx.finish_stores)

    def start_product(self, sums: Value, a: Matrix, b: Matrix, dtype: np.dtype) -> Value:

        def emit(sums: Registers, left: ir.Value, right: ir.Value, thread: ir.Value) -> Registers:
            operands = a._replace(address=left), b._replace(address=right)
            if a.runs and dtype == np.float32:
                return hopper_ptx.add_tf32_product(sums, *operands, thread)
            return hopper_ptx.start_product(sums, *operands, dtype)

        return _update(emit, sums, a.address, b.address, self.team_rank)

    def finish_earlier_products(self) -> None:
        _issue(functools.partial(hopper_ptx.finish_products, 1))

    def finish_products(self, sums: Value) -> Value:
        return _update(functools.partial(hopper_ptx.finish_products, 0), sums)

    def _store_sums(
        self, emit: Callable[..., None], sums: Value, address: Value, dtype: np.dtype
    ) -> None:
        words = mosaic.as_words([address, self.team_rank])
        in_each_thread(lambda sums, at, thread: emit(sums, *at, dtype, *thread), sums, *words)

    def store_rows(self, sums: Value, address: Value, dtype: np.dtype) -> None:
        self._store_sums(hopper_ptx.store_rows, sums, address, dtype)

    def store_transposed(self, sums: Value, address: Value, dtype: np.dtype) -> None:
        self._store_sums(hopper_ptx.store_transposed, sums, address, dtype)


run = functools.partial(mosaic.run, member_type=MosaicHopperMember)
