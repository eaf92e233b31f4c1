"""Applies an activation's slopes to the cotangent in shared memory, ahead of the tensor cores.

The loader's warpgroup has three idle warps, and they do it. A lane keeps to the same 16 bytes of
each row, and so can sum the bias's gradient for those channels as it goes.
"""

import dataclasses
import math

import numpy as np

from pallas_kernels import team
from pallas_kernels.activation import times_slopes
from pallas_kernels.convolution.tensor_core.problem import SUM_TYPE
from pallas_kernels.convolution.tensor_core.tiling import RUN, GradientTiling
from pallas_kernels.team import ACCESS_BYTES, ROW_BYTES, Buffer, HopperMember, Ring, Value

EDITORS = team.WARPGROUP_WARPS - 1
EDITED_ROWS = 2 * RUN  # By a warp at a time. They divide every tile.
ROW_LANES = ROW_BYTES // ACCESS_BYTES
ROWS_AT_ONCE = team.WARP_SIZE // ROW_LANES


@dataclasses.dataclass(frozen=True)
class Editor:
    tiling: GradientTiling
    member: HopperMember
    ring: Ring
    rank: Value  # Among the editors.

    @property
    def _width(self) -> int:
        return ACCESS_BYTES // self.tiling.problem.dtype.itemsize

    @property
    def _place(self) -> tuple[Value, Value]:
        """This lane's first row, and its piece of each."""
        return team.divide(self.member.team_rank & (team.WARP_SIZE - 1), ROW_LANES)

    def _edit_box(self, address: Value, bias_sums: Value) -> Value:
        tiling, member, dtype = self.tiling, self.member, self.tiling.problem.dtype
        memory, (own_row, piece) = member.typed("ring", dtype), self._place
        how = {"offsets": range(self._width), "width": self._width}

        def edit_rows(first: Value, bias_sums: Value) -> Value:
            starts = []
            for step in range(0, EDITED_ROWS, ROWS_AT_ONCE):
                swizzled = piece ^ (own_row + step % RUN)
                within = (first + own_row + step) * ROW_BYTES + swizzled * ACCESS_BYTES
                starts.append(team.divide(address - self.ring.memory + within, dtype.itemsize)[0])
            to_slopes = 0, tiling.slopes_start // dtype.itemsize
            loaded = [
                [member.load_as(SUM_TYPE, memory, start + skip, **how) for skip in to_slopes]
                for start in starts
            ]
            for start, (cotangent, slopes) in zip(starts, loaded, strict=True):
                products = times_slopes(cotangent, slopes)
                bias_sums = bias_sums + products
                if dtype == SUM_TYPE:
                    products = member.round_to_tf32(products)
                member.store_converted(memory, start, products, **how)
            return bias_sums

        rows = self.rank * EDITED_ROWS, math.prod(tiling.tile), EDITORS * EDITED_ROWS
        return member.loop(*rows, edit_rows, bias_sums)

    def no_bias_sums(self) -> list[Value]:
        return [self.member.zeros(self._width, SUM_TYPE)] * self.tiling.cotangent_boxes

    def edit(self, turn: Value, bias_sums: list[Value]) -> list[Value]:
        """Returns the new sums for each box of the cotangent."""
        stage, box_bytes = self.ring.start_edit(turn), self.tiling.cotangent_bytes
        sums = [self._edit_box(stage + i * box_bytes, each) for i, each in enumerate(bias_sums)]
        self.ring.finish_edit(turn)
        return sums

    def store_bias_sums(self, parts: Buffer, split: Value, channel: Value, sums: Value) -> None:
        """Each editor has a row of its own."""
        member, problem, (own_row, piece) = self.member, self.tiling.problem, self._place
        row = (split * EDITORS + self.rank) * problem.layer_outputs
        for i, each in enumerate(sums):
            for distance in ROW_LANES, 2 * ROW_LANES:
                each = each + member.shuffle_xor(each, distance)
            first = channel + i * problem.row + piece * self._width
            inside = first + member.arange(self._width, np.dtype(np.int32)) < problem.layer_outputs
            mask = inside & (own_row == 0)
            member.store(parts, row + first, each, mask, offsets=range(self._width))
