"""What a body can do on Hopper alone: copy boxes, wait on barriers in memory, use tensor cores.

Addresses are int32 bytes of shared memory. A whole warp makes each call, with the same arguments
in every lane; a whole warpgroup makes those on sums.

Sums are a float32 matrix of 64 rows, in a vector. Element i of thread t of the warpgroup is in row
16 (t // 32) + t % 32 // 4 + 8 (i // 2 % 2), and column 8 (i // 4) + 2 (t % 4) + i % 2.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm, memref

from pallas_kernels import compat
from pallas_kernels.team import mosaic, ptx
from pallas_kernels.team.hopper import ptx as hopper_ptx
from pallas_kernels.team.hopper.tiles import ROW_BYTES, Matrix, View
from pallas_kernels.team.member import Buffer
from pallas_kernels.team.mosaic import Registers, in_each_thread
from pallas_kernels.team.policy import WARPGROUP_SIZE
from pallas_kernels.team.scratch import Scratch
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


class Source(NamedTuple):
    """The views of a buffer that one warp loads boxes from."""

    buffer: Buffer
    views: Sequence[View]
    own_maps: Value = None  # Their address in global memory, if the launch's maps don't serve.


def source_scratch(dtype: np.dtype, **view_counts: int) -> dict[str, Scratch]:
    """What a policy needs for `open_source`, on the buffers of these names."""
    return {
        f"{name}_maps": Scratch((count, hopper_ptx.MAP_BYTES), np.int8, level=1)
        for name, count in view_counts.items()
        if dtype == np.float32
    }


def _words(values: Sequence[Value]) -> list[Value]:
    return [jnp.asarray(value).astype(np.int32) for value in values]


def _issue(instruction: Callable[..., Any], *values: Value) -> None:
    in_each_thread(lambda *words: instruction(*(word for (word,) in words)), *_words(values))


def _tensor_maps(views: Sequence[View], context: Any, ref: ir.Value) -> list[ir.Value]:
    pointers = (compat.tensor_map(context, ref, _AsView(v), v.box, ROW_BYTES) for v in views)
    return [llvm.ptrtoint(ptx.integer(64), pointer) for pointer in pointers]


def _copy(
    instruction: Callable[..., None], views: Sequence[View], *values: Value, **buffer: Any
) -> None:
    def emit(maps: list[ir.Value], which: Registers, *words: Registers) -> None:
        instruction(hopper_ptx.choose(maps, *which), *(word for (word,) in words))

    in_each_thread(emit, *_words(values), locate=functools.partial(_tensor_maps, views), **buffer)


def _update(emit: Callable[..., Registers], sums: Value, *values: Value) -> Value:
    return in_each_thread(
        lambda sums, *words: [emit(sums, *(word for (word,) in words))],
        sums,
        *_words(values),
        results=[(len(sums), sums.dtype)],
    )[0]


class HopperMember(mosaic.MosaicMember):
    def warp_rank(self) -> Value:
        return in_each_thread(
            lambda thread: [[hopper_ptx.warp_rank(*thread)]], self.team_rank, results=[_WORD]
        )[0]

    def address(self, name: str) -> Value:
        """Of a scratch buffer. It is a multiple of 1024."""
        scratch = [self.scratch[name]]
        return in_each_thread(lambda base: [[base]], results=[_WORD], writes=scratch)[0]

    def look_up(self, numbers: Sequence[int], index: Value) -> Value:
        if isinstance(index, int):
            return numbers[index]
        steps = set(np.diff(numbers).tolist()) or {0}
        if len(steps) == 1:
            return numbers[0] + steps.pop() * index
        return in_each_thread(
            lambda i: [[hopper_ptx.look_up(numbers, *i)]], *_words([index]), results=[_WORD]
        )[0]

    def create_barrier(self, barrier: Value, arrivals: int) -> None:
        """In 8 bytes, by a single thread. Each of its phases ends after this many arrivals."""
        _issue(functools.partial(hopper_ptx.create_barrier, arrivals=arrivals), barrier)

    def arrive(self, barrier: Value, mask: Value) -> None:
        """Once for the warp, if the mask is on."""
        in_each_thread(lambda at, on: hopper_ptx.arrive(*at, *on), *_words([barrier]), mask)

    def expect_bytes(self, barrier: Value, count: int) -> None:
        """Arrives, and has the phase also wait for this many bytes from `load_box`."""
        _issue(functools.partial(hopper_ptx.expect_bytes, count=count), barrier)

    def wait(self, barrier: Value, parity: Value) -> None:
        """Until the barrier's phase is no longer of this parity."""
        _issue(hopper_ptx.wait, barrier, parity)

    def meet(self, name: Value, warpgroups: int) -> None:
        """A barrier for only some warpgroups. Its name is 1 to 15."""
        _issue(functools.partial(hopper_ptx.meet, threads=warpgroups * WARPGROUP_SIZE), name)

    def publish_shared(self) -> None:
        """Copies after the next barrier follow this thread's loads and stores in shared memory."""
        _issue(hopper_ptx.publish_shared)

    def open_source(self, buffer: Buffer, views: Sequence[View]) -> Source:
        """Once for each buffer, by the warp that will load it. float32 arrives rounded to TF32."""
        if buffer.dtype != np.float32:
            return Source(buffer, views)
        # Mosaic makes no map of that type, and its own are read-only, so each team edits a copy.
        room = self.scratch[f"{buffer.name}_maps"]
        (base,) = in_each_thread(lambda base: [[base]], results=[_ADDRESS], writes=[room])
        own_maps = base + room.start
        in_each_thread(
            lambda maps, target: hopper_ptx.copy_maps_as_tf32(maps, *target),
            own_maps,
            reads=[buffer],
            locate=functools.partial(_tensor_maps, views),
        )
        return Source(buffer, views, own_maps)

    def load_box(
        self, source: Source, which: Value, corner: Sequence[Value], address: Value, barrier: Value
    ) -> None:
        """Starts to copy a box of the source's views[which] to consecutive rows."""
        (buffer, views, own_maps), operands = source, (address, barrier, *corner)
        if own_maps is None:
            _copy(hopper_ptx.load_box, views, which, *operands, reads=[buffer])
            return
        in_each_thread(
            lambda *words: hopper_ptx.load_box(*(word for (word,) in words)),
            own_maps + which * hopper_ptx.MAP_BYTES,
            *_words(operands),
        )

    def store_box(
        self,
        buffer: Buffer,
        views: Sequence[View],
        which: Value,
        corner: Sequence[Value],
        address: Value,
    ) -> None:
        """The reverse of `load_box`."""
        _copy(hopper_ptx.store_box, views, which, address, *corner, writes=[buffer])

    def finish_stores(self) -> None:
        """Waits until this warp's stores have read their rows."""
        _issue(hopper_ptx.finish_stores)

    def start_product(self, sums: Value, a: Matrix, b: Matrix, dtype: np.dtype) -> Value:
        """Adds to each sum the products of a line of `a` and one of `b`.

        Until `finish_products`, the result may go only to another product. Of float32, it ignores
        the bits that TF32 lacks. Along rows it reads float32 with ordinary loads, so a copy over
        those rows needs `publish_shared` first.
        """

        def emit(sums: Registers, left: ir.Value, right: ir.Value, thread: ir.Value) -> Registers:
            operands = a._replace(address=left), b._replace(address=right)
            if a.runs and dtype == np.float32:
                return hopper_ptx.add_tf32_product(sums, *operands, thread)
            return hopper_ptx.start_product(sums, *operands, dtype)

        return _update(emit, sums, a.address, b.address, self.team_rank)

    def finish_earlier_products(self) -> None:
        """Waits until all but the last have read their operands."""
        _issue(functools.partial(hopper_ptx.finish_products, 1))

    def finish_products(self, sums: Value) -> Value:
        return _update(functools.partial(hopper_ptx.finish_products, 0), sums)

    def _store_sums(
        self, emit: Callable[..., None], sums: Value, address: Value, dtype: np.dtype
    ) -> None:
        words = _words([address, self.team_rank])
        in_each_thread(lambda sums, at, thread: emit(sums, *at, dtype, *thread), sums, *words)

    def store_rows(self, sums: Value, address: Value, dtype: np.dtype) -> None:
        """Writes this warp's 16 rows, of as many columns as fill a row of shared memory."""
        self._store_sums(hopper_ptx.store_rows, sums, address, dtype)

    def store_transposed(self, sums: Value, address: Value, dtype: np.dtype) -> None:
        """Writes each column of the sums to a row. A row holds only two warps' float32 values."""
        self._store_sums(hopper_ptx.store_transposed, sums, address, dtype)


run = functools.partial(mosaic.run, member_type=HopperMember)
