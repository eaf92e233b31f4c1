"""Runs a tensor-core kernel's own body on NumPy arrays, with a Python thread for each warp.

It stands in for `team.launch`, and checks all that a body decides: its views, addresses, tables
and barriers. It knows nothing of the instructions' encodings; the GPU tests cover those.
Shared memory and outputs start as NaN. A product reads its operands as late as the hardware may,
and so does a store, so a stage that is released too soon gives a wrong answer. As on the GPU, a
load rounds float32 to TF32, and a product ignores any bits past those.
"""

import collections
import concurrent.futures
import math
import threading

import jax
import numpy as np

from pallas_kernels import team
from pallas_kernels.team import ROW_BYTES, WARP_SIZE
from pallas_kernels.team.hopper.member import Source
from pallas_kernels.team.hopper.ptx import MAP_BYTES
from pallas_kernels.team.policy import allocations

PATIENCE_S = 60


def cut_to_tf32(x):
    return (x.view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32)


def round_to_tf32(x):
    """To nearest, and a tie to even."""
    bits = x.view(np.uint32)
    rounded = cut_to_tf32(bits + np.uint32(0xFFF) + (bits >> 13 & 1))
    return np.where(np.isnan(x), np.float32(np.nan), rounded)


class Team:
    def __init__(self, policy):
        self.addresses, size = {}, 0
        for name, scratch in allocations(policy, 0).items():
            self.addresses[name], size = size, size + scratch.padded_bytes
        self.memory = np.full(size, 0xFF, np.uint8)
        self.barriers, self.changed, self.failed = {}, threading.Condition(), False
        self.warps = policy.team_size // WARP_SIZE

    def rows(self, address, count, dtype):
        assert address % ROW_BYTES == 0
        assert 0 <= address <= len(self.memory) - count * ROW_BYTES
        return self.memory[address : address + count * ROW_BYTES].view(dtype).reshape(count, -1)

    def count(self, address, arrivals=0, expected_bytes=0):
        with self.changed:
            barrier = self.barriers[address]
            barrier.update(arrived=arrivals, bytes=expected_bytes)
            assert barrier["arrived"] <= barrier["arrivals"]
            if barrier["arrived"] == barrier["arrivals"] and not barrier["bytes"]:
                barrier.update(phase=1, arrived=-barrier["arrivals"])
                self.changed.notify_all()

    def fail(self):
        with self.changed:
            self.failed = True
            self.changed.notify_all()

    def wait(self, address, parity):
        barrier = self.barriers[address]
        with self.changed:
            self.changed.wait_for(lambda: self.failed or barrier["phase"] % 2 != parity, PATIENCE_S)
            if barrier["phase"] % 2 == parity:
                raise TimeoutError("A warp waits for a barrier that nothing completes.")

    def meet(self, name, warps):
        key = "named", name
        with self.changed:
            parity = self.barriers.setdefault(key, collections.Counter(arrivals=warps))["phase"] % 2
            self.count(key, 1)
            self.wait(key, parity)


def box_indices(buffer, view, corner):
    """Each element's place in the buffer, and whether it is inside the view."""
    itemsize = buffer.dtype.itemsize
    assert len(view.shape) <= 5
    assert max(view.box) <= team.LONGEST_BOX
    assert (view.strides[-1], view.box[-1] * itemsize) == (1, ROW_BYTES)
    assert all(n * itemsize % 16 == 0 for n in (view.start, *view.strides[:-1], corner[-1]))
    last = view.start + team.flat_index([n - 1 for n in view.shape], view.strides)
    assert min(view.shape) > 0
    assert last < buffer.size
    places = np.indices(view.box).reshape(len(view.box), -1) + np.array(corner)[:, None]
    inside = ((places >= 0) & (places < np.array(view.shape)[:, None])).all(0)
    indices = view.start + np.array(view.strides) @ places
    return indices.reshape(-1, view.box[-1]), inside.reshape(-1, view.box[-1])


class Warp:
    """A `HopperMember`. A value that differs between lanes is an array that ends in 32."""

    def __init__(self, shared, rank, policy, warp):
        self.team, self.warp = shared, warp
        self.league_rank, self.league_size = rank, policy.league_size
        self.team_rank = np.arange(WARP_SIZE, dtype=np.int32) + warp * WARP_SIZE
        self.products, self.stores, self.added = [], [], 0
        self.workspaces, self.has_unfenced_loads = allocations(policy, 1), False

    def warp_rank(self):
        return self.warp

    def address(self, name):
        return self.team.addresses[name]

    def look_up(self, numbers, index):
        assert index >= 0
        return numbers[index]

    def when(self, condition, body, state):
        return body(state) if np.any(condition) else state

    def loop(self, start, stop, step, body, state):
        for i in range(start, stop, step):
            state = body(i, jax.tree.map(lambda x: x if np.ndim(x) else int(x), state))
        return state

    def constants(self, numbers, dtype):
        return np.repeat(np.array(numbers, dtype)[:, None], WARP_SIZE, 1)

    def zeros(self, size, dtype):
        return np.zeros((size, WARP_SIZE), dtype)

    def take(self, vector, places):
        return np.asarray(vector)[places]

    def slice(self, vector, start, size):
        return vector[start : start + size]

    def load_as(self, dtype, buffer, index, mask, offsets):
        places, mask = np.asarray(index) + np.array(offsets)[:, None], np.asarray(mask)
        return np.where(mask, buffer.ref[places * mask], 0).astype(dtype)

    def barrier(self):
        self.team.meet(0, self.team.warps)

    def meet(self, name, warpgroups):
        self.team.meet(name, 4 * warpgroups)

    def warp_barrier(self):
        """A warp's lanes are always together."""

    def publish_shared(self):
        self.has_unfenced_loads = False

    def create_barrier(self, barrier, arrivals):
        self.team.barriers[barrier] = collections.Counter(arrivals=arrivals)

    def arrive(self, barrier, mask):
        if mask:
            assert not self.has_unfenced_loads, "a stage is freed with no fence after its loads"
            self.team.count(int(barrier), 1)

    def expect_bytes(self, barrier, count):
        self.team.count(int(barrier), 1, count)

    def wait(self, barrier, parity):
        self.team.wait(int(barrier), parity)

    def open_source(self, buffer, views):
        if buffer.dtype == np.float32:
            assert self.workspaces[f"{buffer.name}_maps"].size == len(views) * MAP_BYTES
        return Source(buffer, views)

    def load_box(self, source, which, corner, address, barrier):
        buffer, views, _ = source
        indices, inside = box_indices(buffer, views[which], corner)
        rows = self.team.rows(int(address), len(indices), buffer.dtype)
        rows[:] = np.where(inside, buffer.ref[indices * inside], 0)
        if buffer.dtype == np.float32:
            rows[:] = round_to_tf32(rows)
        self.team.count(int(barrier), expected_bytes=-rows.nbytes)

    def store_box(self, buffer, views, which, corner, address):
        self.stores.append((buffer, *box_indices(buffer, views[which], corner), int(address)))

    def finish_stores(self):
        while self.stores:
            buffer, indices, inside, address = self.stores.pop()
            assert np.isnan(buffer.ref[indices[inside]].astype(np.float32)).all(), "written twice"
            buffer.ref[indices[inside]] = self.team.rows(address, len(indices), buffer.dtype)[
                inside
            ]

    def _lines(self, matrix, count, dtype):
        address, row = int(matrix.address), ROW_BYTES // dtype.itemsize
        if not matrix.runs:
            assert matrix.depth % 32 == 0
            return self.team.rows(address, count, dtype)[:, : matrix.depth // dtype.itemsize]
        assert len(matrix.runs) % 2 == 0
        blocks = (address + b * matrix.block_distance for b in range(count // row))
        return np.block([[self.team.rows(b + r, 8, dtype).T for r in matrix.runs] for b in blocks])

    def _places_of_sums(self, count):
        """The row among this warp's 16, and the column."""
        i, lane = np.arange(count)[:, None], np.arange(WARP_SIZE)
        return lane // 4 + 8 * (i // 2 % 2), 8 * (i // 4) + 2 * (lane % 4) + i % 2

    def start_product(self, sums, a, b, dtype):
        assert len(sums) % 4 == 0
        assert len(sums) <= 128
        self.products.append((a, b, len(sums), dtype))
        self.has_unfenced_loads |= bool(a.runs) and dtype == np.float32
        return sums

    def finish_earlier_products(self, pending=1):
        while len(self.products) > pending:
            a, b, count, dtype = self.products.pop(0)
            left = self._lines(a, 64, dtype)[16 * (self.warp % 4) :][:16]
            with np.errstate(all="ignore"):  # Halo columns may hold anything.
                factors = left, self._lines(b, 2 * count, dtype)
                left, right = (cut_to_tf32(x.astype(np.float32)) for x in factors)
                product = left @ right.T
                self.added = self.added + product[self._places_of_sums(count)]

    def finish_products(self, sums):
        self.finish_earlier_products(0)
        sums, self.added = sums + self.added, 0
        return sums

    def store_rows(self, sums, address, dtype):
        assert 2 * len(sums) * dtype.itemsize == ROW_BYTES
        self.team.rows(int(address), 16, dtype)[self._places_of_sums(len(sums))] = sums

    def store_transposed(self, sums, address, dtype):
        rows, columns = self._places_of_sums(len(sums))
        target = self.team.rows(int(address), 2 * len(sums), dtype)
        with np.errstate(all="ignore"):
            target[columns, (rows + 16 * (self.warp % 4)) % target.shape[1]] = sums


def launch(body, policy, target, *, name, inputs, outputs, tensor_cores):
    policy.resolved(target.device)
    results = {key: np.full(math.prod(s.shape), np.nan, s.dtype) for key, s in outputs.items()}
    arrays = {**{key: np.asarray(x).ravel() for key, x in inputs.items()}, **results}
    buffers = {key: team.Buffer(key, x.size, x.dtype, x) for key, x in arrays.items()}
    warps = policy.team_size // WARP_SIZE

    def run(warp):
        try:
            with team.kernel_settings():
                body(warp, **buffers)
            assert not warp.stores, "a team ends before its stores have read shared memory"
        except BaseException:
            warp.team.fail()
            raise

    with concurrent.futures.ThreadPoolExecutor(warps) as pool:
        for rank in range(policy.league_size):
            shared = Team(policy)
            runs = [pool.submit(run, Warp(shared, rank, policy, warp)) for warp in range(warps)]
            errors = [error for each in runs if (error := each.exception())]
            if errors:  # The cause, before the warps that it stranded.
                raise min(errors, key=lambda e: isinstance(e, TimeoutError))
    return [results[key].reshape(s.shape) for key, s in outputs.items()]
