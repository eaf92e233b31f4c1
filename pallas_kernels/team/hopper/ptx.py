"""Hopper's instructions for TMA, barriers and tensor cores. Addresses are in shared memory."""

import functools
from collections.abc import Sequence

import numpy as np
from jax.experimental.mosaic.gpu import utils
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith

from pallas_kernels.team import ptx
from pallas_kernels.team.device import WARP_SIZE
from pallas_kernels.team.hopper.tiles import MAP_BYTES, ROW_BYTES, Matrix
from pallas_kernels.team.ptx import inline, register_list

RUN_BYTES = 8 * ROW_BYTES  # The swizzle repeats after eight rows.
STEP_BYTES = 32  # Of each row, summed by one instruction.
TF32_ELEMENTS = 11  # Among a tensor map's element types.


def _in_one_lane(text: str) -> str:
    """Always the same lane of the warp."""
    return f"{{.reg .pred one; elect.sync _|one, -1; @one {text}}}"


def _word(text: str, *operands: ir.Value) -> ir.Value:
    return inline(text, operands, [ptx.integer(32)], pure=True)[0]


def warp_rank(thread: ir.Value) -> ir.Value:
    # The shuffle shows the compiler that the whole warp agrees on it.
    text = "shr.u32 $0, $1, 5; shfl.sync.idx.b32 $0, $0, 0, 31, -1;"
    return inline(text, [thread], [thread.type])[0]


def look_up(numbers: Sequence[int], index: ir.Value) -> ir.Value:
    if len(numbers) > WARP_SIZE:
        table = f".global .s32 table[] = {{{', '.join(map(str, numbers))}}};"
        place = ".reg .u64 at; mov.u64 at, table; mad.wide.u32 at, $1, 4, at;"
        return inline(f"{{{table} {place} ld.global.nc.s32 $0, [at];}}", [index], [index.type])[0]
    # A short table has an entry in each lane, since its first load would miss L1.
    lane = _word("mov.u32 $0, %laneid;")
    entry = choose([utils.c(number, index.type) for number in numbers], lane)
    return inline("shfl.sync.idx.b32 $0, $1, $2, 31, -1;", [entry, index], [index.type])[0]


def round_to_tf32(x: ir.Value) -> ir.Value:
    return inline("cvt.rn.tf32.f32 $0, $1;", [x], [x.type], pure=True)[0]


def create_barrier(barrier: ir.Value, arrivals: int) -> None:
    inline(f"mbarrier.init.shared.b64 [$0], {arrivals};", [barrier])


def arrive(barrier: ir.Value, mask: ir.Value) -> None:
    elect = ".reg .pred one; elect.sync _|one, -1; and.pred one, one, $1;"
    inline(f"{{{elect} @one mbarrier.arrive.shared.b64 _, [$0];}}", [barrier, mask])


def arrive_in_each_lane(barrier: ir.Value) -> None:
    inline("mbarrier.arrive.shared.b64 _, [$0];", [barrier])


def expect_bytes(barrier: ir.Value, count: int) -> None:
    inline(_in_one_lane(f"mbarrier.arrive.expect_tx.shared.b64 _, [$0], {count};"), [barrier])


def wait(barrier: ir.Value, parity: ir.Value) -> None:
    attempt = "mbarrier.try_wait.parity.shared.b64 done, [$0], $1;"
    inline(f"{{.reg .pred done; again: {attempt} @!done bra again;}}", [barrier, parity])


def meet(name: ir.Value, threads: int) -> None:
    inline(f"barrier.sync $0, {threads};", [name])


def publish_shared() -> None:
    inline("fence.proxy.async.shared::cta;", [])


def choose(values: Sequence[ir.Value], which: ir.Value) -> ir.Value:
    chosen = values[0]
    for i, other in enumerate(values[1:], 1):
        here = arith.cmpi(arith.CmpIPredicate.eq, which, utils.c(i, which.type))
        chosen = arith.select(here, other, chosen)
    return chosen


def copy_maps_as_tf32(tensor_maps: Sequence[ir.Value], target: ir.Value) -> None:
    """Writes these to global memory, with the type that makes TMA round float32."""
    assert len(tensor_maps) <= WARP_SIZE
    lane, starts = _word("mov.u32 $0, %laneid;"), range(0, len(tensor_maps) * MAP_BYTES, MAP_BYTES)
    for tensor_map, start in zip(tensor_maps, starts, strict=True):
        words = ptx.advance(tensor_map, lane, 4), ptx.advance(target, lane, 4)
        inline(f"{{.reg .b32 word; ld.b32 word, [$0]; st.global.b32 [$1 + {start}], word;}}", words)
    ptx.warp_barrier(WARP_SIZE)
    has_map = f".reg .pred has; setp.lt.u32 has, $1, {len(tensor_maps)};"
    retype = f"tensormap.replace.tile.elemtype.global.b1024.b32 [$0], {TF32_ELEMENTS};"
    inline(f"{{{has_map} @has {retype}}}", [ptx.advance(target, lane, MAP_BYTES), lane])
    inline("fence.proxy.tensormap::generic.release.gpu;", [])
    ptx.warp_barrier(WARP_SIZE)
    for start in starts:
        acquire = f"fence.proxy.tensormap::generic.acquire.gpu [$0], {MAP_BYTES};"
        inline(acquire, [ptx.advance(target, start, 1)])


def _box(first: int, rank: int) -> str:
    """The tensor map is operand 0. TMA takes the innermost coordinate first."""
    return f"[$0, {{{', '.join(f'${first + i}' for i in reversed(range(rank)))}}}]"


def load_box(tensor_map: ir.Value, address: ir.Value, barrier: ir.Value, *corner: ir.Value) -> None:
    copy = f"cp.async.bulk.tensor.{len(corner)}d.shared::cluster.global"
    text = f"{copy}.mbarrier::complete_tx::bytes [$1], {_box(3, len(corner))}, [$2];"
    inline(_in_one_lane(text), [tensor_map, address, barrier, *corner])


def store_box(tensor_map: ir.Value, address: ir.Value, *corner: ir.Value) -> None:
    copy = f"cp.async.bulk.tensor.{len(corner)}d.global.shared::cta.bulk_group"
    inline(_in_one_lane(f"{copy} {_box(2, len(corner))}, [$1];"), [tensor_map, address, *corner])
    inline("cp.async.bulk.commit_group;", [])


def finish_stores() -> None:
    inline("cp.async.bulk.wait_group.read 0;", [])


def _descriptors(name: str, operand: str, matrix: Matrix) -> list[str]:
    """For each instruction of a product, the text that puts this operand's descriptor in `name`."""
    if matrix.runs:
        pairs = zip(matrix.runs[::2], matrix.runs[1::2], strict=True)
        steps = [(first, second - first) for first, second in pairs]
    else:
        steps = [(start, RUN_BYTES) for start in range(0, matrix.depth, STEP_BYTES)]
    swizzled_rows = 1 << 30
    return [
        f"add.u32 low, {operand}, {(start >> 4) + (matrix.block_distance >> 4 << 16)}; "
        f"mov.b64 {name}, {{low, {swizzled_rows + (distance >> 4)}}};"
        for start, distance in steps
    ]


def start_product(sums: list[ir.Value], a: Matrix, b: Matrix, dtype: np.dtype) -> list[ir.Value]:
    count = len(sums)
    if dtype in ptx.HALF_TYPES:
        name, depth, layouts = ptx.HALF_TYPES[dtype], 16, f", {bool(a.runs):d}, {bool(b.runs):d}"
    else:
        name, depth, layouts = "tf32", 8, ""
    product = (
        f"wgmma.mma_async.sync.aligned.m64n{2 * count}k{depth}.f32.{name}.{name} "
        f"{register_list(0, count)}, a, b, 1, 1, 1{layouts};"
    )
    operands = _descriptors("a", f"${count}", a), _descriptors("b", f"${count + 1}", b)
    steps = " ".join(f"{left} {right} {product}" for left, right in zip(*operands, strict=True))
    text = (
        "{.reg .b32 low; .reg .b64 a, b; wgmma.fence.sync.aligned; "
        f"{steps} wgmma.commit_group.sync.aligned;}}"
    )
    starts = [_word("bfe.u32 $0, $1, 4, 14;", matrix.address) for matrix in (a, b)]
    return inline(text, starts, updated=sums)


def finish_products(pending: int, sums: Sequence[ir.Value] = ()) -> list[ir.Value]:
    return inline(f"wgmma.wait_group.sync.aligned {pending};", [], updated=sums)


def _field(thread: ir.Value, first: int, bits: int, scale: int) -> ir.Value:
    """Some bits of the thread's rank, times `scale`."""
    return _word(f"bfe.u32 $0, $1, {first}, {bits}; mul.lo.u32 $0, $0, {scale};", thread)


def _swizzled(*terms: ir.Value | int) -> ir.Value:
    """Where the byte at the sum of `terms` really lies."""
    words = (utils.c(t, ptx.integer(32)) if isinstance(t, int) else t for t in terms)
    text = "{.reg .b32 row; shr.u32 row, $1, 3; and.b32 row, row, 0x70; xor.b32 $0, $1, row;}"
    return _word(text, functools.reduce(arith.addi, words))


def add_tf32_product(
    sums: list[ir.Value], a: Matrix, b: Matrix, thread: ir.Value
) -> list[ir.Value]:
    """A product along rows, which wgmma has only in 16 bits, by each warp's own instructions."""
    # A lane takes rows 2i and 2i + 1 as its terms i and i + 4, so that no two share a bank.
    lane = _field(thread, 0, 2, 2 * ROW_BYTES), _field(thread, 2, 3, 4)
    warp = _field(thread, 5, 1, 64), _field(thread, 6, 1, a.block_distance)

    def load(start: int, column: int, *terms: ir.Value) -> list[ir.Value]:
        words = []
        for row in start, start + ROW_BYTES:
            first = _swizzled(*terms, *lane, row % RUN_BYTES)
            address = arith.xori(first, utils.c(4 * column, first.type))
            text = f"ld.shared.b32 $0, [$1 + {row - row % RUN_BYTES}];"
            words += inline(text, [address], [first.type])
        return words

    product = (
        "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
        "{$0, $1, $2, $3}, {$4, $6, $5, $7}, {$8, $9}, {$0, $1, $2, $3};"
    )
    # Runs that are swizzled alike share their addresses' registers.
    for a_run, b_run in sorted(zip(a.runs, b.runs, strict=True), key=lambda r: r[1] % RUN_BYTES):
        left = [word for column in (0, 8) for word in load(a_run, column, a.address, *warp)]
        for i in range(0, len(sums), 4):
            block, column = divmod(2 * i, ROW_BYTES // 4)
            right = load(b_run + block * b.block_distance, column, b.address)
            sums[i : i + 4] = inline(product, [*left, *right], updated=sums[i : i + 4])
    return sums


def store_transposed(
    sums: Sequence[ir.Value], address: ir.Value, dtype: np.dtype, thread: ir.Value
) -> None:
    if dtype == np.float32:
        lane = (
            _field(thread, 0, 2, 2 * ROW_BYTES),
            _field(thread, 2, 3, 4),
            _field(thread, 5, 1, 64),
        )
        places = [_swizzled(address, *lane, i % 2 * ROW_BYTES + i // 2 * 32) for i in range(4)]
        for i, value in enumerate(sums):
            inline(f"st.shared.f32 [$0 + {i // 4 * RUN_BYTES}], $1;", [places[i % 4], value])
        return
    # Each lane names one row of an 8 x 8 block.
    rows = _field(thread, 0, 3, ROW_BYTES), _field(thread, 4, 1, RUN_BYTES)
    place = _swizzled(address, *rows, _field(thread, 3, 1, 16), _field(thread, 5, 2, 32))
    for i in range(0, len(sums), 8):
        words = ptx.round_pairs(sums[i : i + 8], dtype)
        store = f"stmatrix.sync.aligned.m8n8.x{len(words)}.trans.shared.b16"
        text = f"{store} [$0 + {i // 4 * RUN_BYTES}], {register_list(1, len(words))};"
        inline(text, [place, *words])


def store_rows(
    sums: Sequence[ir.Value], address: ir.Value, dtype: np.dtype, thread: ir.Value
) -> None:
    if dtype == np.float32:
        lane = _field(thread, 2, 3, ROW_BYTES), _field(thread, 0, 2, 8)
        for i in range(0, len(sums), 2):
            place = _swizzled(address, *lane, i // 2 % 2 * RUN_BYTES + i // 4 * 32)
            ptx.store(place, sums[i : i + 2], dtype, None)
        return
    lane = _field(thread, 0, 4, ROW_BYTES), _field(thread, 4, 1, 16)
    for i in range(0, len(sums), 8):
        text = f"stmatrix.sync.aligned.m8n8.x4.shared.b16 [$0], {register_list(1, 4)};"
        inline(text, [_swizzled(address, *lane, 4 * i), *ptx.round_pairs(sums[i : i + 8], dtype)])
