"""The gradient in the weights, as a product of the cotangent and shifted data along positions.

A team keeps its part of the gradient in registers throughout: in each warpgroup, 64 outputs by a
strip of taps and inputs. One warp loads each tile's cotangent and data into a ring. Teams that
split the tiles write partial sums, which a second kernel adds in a fixed order.

Behind an activation, `editing` multiplies each stage's cotangent by the slopes.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import cast

import jax

from pallas_kernels import team
from pallas_kernels.convolution.slopes import Slopes, with_bias_added_up
from pallas_kernels.convolution.tensor_core.editing import EDITORS, Editor
from pallas_kernels.convolution.tensor_core.problem import SUM_ROWS, SUM_TYPE, WARP_ROWS
from pallas_kernels.convolution.tensor_core.tiling import GradientTiling, consecutive_runs
from pallas_kernels.partial_sums import add_up
from pallas_kernels.team import (
    ROW_BYTES,
    WARPGROUP_WARPS,
    Buffer,
    HopperMember,
    Matrix,
    Ring,
    Value,
)


@dataclasses.dataclass(frozen=True)
class _Team:
    tiling: GradientTiling
    member: HopperMember
    ring: Ring
    split: Value
    job: Value
    channel: Value

    @property
    def _turns(self) -> Value:
        return team.ceil_div(self.tiling.tiles - self.split, self.tiling.splits)

    def _cotangent_boxes(self, turn: Value, stage: Value) -> Iterator[tuple[Value, ...]]:
        """The view, the corner and the address of each."""
        tiling = self.tiling
        corner, cut = tiling.place(self.split + turn * tiling.splits)
        for i in range(tiling.cotangent_boxes):
            at = [*corner, self.channel + i * tiling.problem.row]
            yield cut, at, stage + i * tiling.cotangent_bytes

    def load(self, data: Buffer, cotangent: Buffer, slopes: Buffer | None) -> None:
        tiling, member, schedule = self.tiling, self.member, self.tiling.schedule
        row = tiling.problem.row
        data_source = member.open_source(data, schedule.data_views((*tiling.box, row)))
        if slopes:  # Their products are rounded, and so the factors are not.
            sources = [team.Source(each, tiling.cotangent_views) for each in (cotangent, slopes)]
        else:
            sources = [member.open_source(cotangent, tiling.cotangent_views)]
        boxes = []  # Each is a view's number, the offsets, and the first input.
        for box_of_each_job in zip(*tiling.jobs.boxes, strict=True):
            loads = [(schedule.loads[number], first) for number, first in box_of_each_job]
            table = [(schedule.data_phases.index(at.phase), *at.offset, i) for at, i in loads]
            boxes.append([member.look_up(column, self.job) for column in zip(*table, strict=True)])

        def load_tile(turn: Value, _: None) -> None:
            corner, _ = tiling.place(self.split + turn * tiling.splits)
            stage, barrier = self.ring.fill(turn, tiling.loaded_bytes)
            for i, source in enumerate(sources):
                for cut, at, address in self._cotangent_boxes(
                    turn, stage + i * tiling.slopes_start
                ):
                    member.load_box(source, cut, at, address, barrier)
            for i, (view, *offsets) in enumerate(boxes):
                at = [c + offset for c, offset in zip([*corner, 0], offsets, strict=True)]
                address = stage + tiling.data_start + i * tiling.data_bytes
                member.load_box(data_source, view, at, address, barrier)

        member.loop(0, self._turns, 1, load_tile, None)

    def edit(self, rank: Value, bias: Buffer, products: Buffer | None) -> None:
        """Every job edits the same cotangent, and the first keeps what comes of it."""
        tiling, member = self.tiling, self.member
        editor, is_first = Editor(tiling, member, self.ring, rank), self.job == 0

        def edit_tile(turn: Value, bias_sums: list[Value]) -> list[Value]:
            def store(_: None) -> None:
                for cut, at, address in self._cotangent_boxes(turn, self.ring.read(turn)):
                    member.store_box(
                        cast(Buffer, products), tiling.cotangent_views, cut, at, address
                    )

            bias_sums = editor.edit(turn, bias_sums)
            member.finish_stores()
            self.ring.release(turn - 1, turn > 0)
            if products:  # The last editor has the fewest rows.
                member.when(is_first & (rank == EDITORS - 1), store, None)
            return bias_sums

        sums = member.loop(0, self._turns, 1, edit_tile, editor.no_bias_sums())
        member.when(
            is_first, lambda _: editor.store_bias_sums(bias, self.split, self.channel, sums), None
        )
        member.finish_stores()

    def free_the_ring(self) -> None:
        """Every multiplying warp must call this, and with slopes those of the loader's too."""
        self.member.meet(1, self.tiling.warpgroups + self.tiling.problem.has_slopes)

    def _sum(self, strip: Value, group: Value) -> Value:
        tiling, member, jobs = self.tiling, self.member, self.tiling.jobs
        starts = [
            boxes.index(each.boxes[0]) * tiling.data_bytes
            + team.flat_index(each.shift, tiling.pitches)
            for job, boxes in zip(jobs.all, jobs.boxes, strict=True)
            for each in job
        ]
        own_data = tiling.data_start + member.look_up(starts, strip)
        own_cotangent = group * (tiling.slopes_start // tiling.channel_groups)
        runs = consecutive_runs(math.prod(tiling.tile))

        def multiply(turn: Value, sums: Value) -> Value:
            stage = self.ring.read(turn)
            cotangent = Matrix(stage + own_cotangent, runs, block_distance=tiling.cotangent_bytes)
            data = Matrix(stage + own_data, tiling.data_runs, block_distance=tiling.block_distance)
            sums = member.start_product(sums, cotangent, data, tiling.problem.dtype)
            member.finish_earlier_products()
            if tiling.problem.dtype == SUM_TYPE:  # This product reads with ordinary loads.
                self.ring.fence_loads()
            self.ring.release(turn - 1, turn > 0)
            return sums

        sums = member.zeros(tiling.columns // 2, SUM_TYPE)
        return member.finish_products(member.loop(0, self._turns, 1, multiply, sums))

    def compute(self, warp: Value, parts: Buffer) -> None:
        tiling, member, problem = self.tiling, self.member, self.tiling.problem
        warps = tiling.jobs.strips, tiling.channel_groups, WARPGROUP_WARPS
        strip, group, warp_of_group = team.unravel(warp, warps)
        strip += self.job * tiling.jobs.strips
        sums = tiling.epilogue.finish_unless_split(member, self._sum(strip, group))
        self.free_the_ring()  # It will hold the sums.

        shape = tiling.splits, problem.layer_outputs, problem.taps, problem.weights_row
        width = ROW_BYTES // parts.dtype.itemsize
        view = team.View(0, shape, team.strides_of(shape), (1, WARP_ROWS, 1, width))
        output = self.channel + group * SUM_ROWS + warp_of_group * WARP_ROWS
        box_bytes, boxes = WARP_ROWS * ROW_BYTES, tiling.columns // width
        addresses = [self.ring.memory + (warp * boxes + i) * box_bytes for i in range(boxes)]
        for i, address in enumerate(addresses):
            member.store_rows(member.slice(sums, i * width // 2, width // 2), address, parts.dtype)
        member.publish_shared()
        member.warp_barrier()
        for i, address in enumerate(addresses):
            block, within = divmod(i * width, problem.row)
            blocks = (each.blocks[block] for job in tiling.jobs.all for each in job)
            tap, first = (member.look_up(field, strip) for field in zip(*blocks, strict=True))
            member.store_box(parts, [view], 0, [self.split, output, tap, first + within], address)
        member.finish_stores()


def weight_gradient(
    tiling: GradientTiling,
    target: team.Target,
    data: jax.Array,
    cotangent: jax.Array,
    slopes: Slopes | None = None,
) -> list[jax.Array]:
    """(outputs, taps, inputs), and what slopes add."""
    problem = tiling.problem

    def body(
        member: HopperMember, data: Buffer, cotangent: Buffer, parts: Buffer, **more: Buffer
    ) -> None:
        editors = EDITORS * problem.has_slopes
        (ring,) = team.open_rings(member, tiling.warpgroups, "ring", editors=editors)
        league = tiling.splits, len(tiling.jobs.all), tiling.channel_tiles
        split, job, channels = team.unravel(member.league_rank, league)
        this = _Team(
            tiling, member, ring, split, job, channels * (SUM_ROWS * tiling.channel_groups)
        )
        warp, loader = member.warp_rank(), tiling.warpgroups * WARPGROUP_WARPS
        member.when(warp == loader, lambda _: this.load(data, cotangent, more.get("slopes")), None)
        if slopes:
            kept = more["bias"], more.get("products")
            member.when(warp > loader, lambda _: this.edit(warp - loader - 1, *kept), None)
            member.when(warp >= loader, lambda _: this.free_the_ring(), None)
        member.when(warp < loader, lambda _: this.compute(warp, parts), None)

    inputs = {"data": problem.pad_data(data), "cotangent": problem.pad_result(cotangent)}
    parts_shape = tiling.splits, tiling.gradient_size
    outputs = {"parts": jax.ShapeDtypeStruct(parts_shape, tiling.parts_type)}
    if slopes:
        slopes = slopes._replace(values=problem.pad_result(slopes.values))
        inputs["slopes"] = slopes.values
        outputs |= slopes.outputs(tiling.splits * EDITORS, problem.layer_outputs, SUM_TYPE)
    parts, *others = team.launch(
        body,
        tiling.policy,
        target,
        name="conv_dense_weight_gradient",
        inputs=inputs,
        outputs=outputs,
        tensor_cores=True,
    )
    others = [x[..., : problem.layer_outputs] for x in with_bias_added_up(others, target)]
    return [problem.crop_weights(add_up(parts, tiling.epilogue, target)), *others]
