"""One way to divide a stencil among teams and threads.

A team computes a *tile* of outputs, and each thread a *block* of them. A block is solid along the
outer axes, so its outputs share loads. Along the last axis it is spread over the tile's width, so
that a warp's loads are neighbours.
"""

import dataclasses
import functools
import itertools
import math

import numpy as np

from pallas_kernels import team
from pallas_kernels.epilogue import Epilogue
from pallas_kernels.filtering.problem import MIRRORING, VOID, Axis, Problem

Shape = tuple[int, ...]

UNMIRRORED = -2
GROUP_BYTES = 384  # Of a thread's registers, for loads in flight.


@dataclasses.dataclass(frozen=True)
class Tiling:
    problem: Problem  # Its filter is the whole box.
    taps: tuple[int, ...]  # Flat indices in the box, in the order of the sum. They may repeat.
    threads: Shape
    block: Shape
    unrolled: bool = True  # If not, the taps' places are read from a table.
    # Whether it is a transpose. A mirroring boundary then extends no data, but says to which
    # output each sum past the ends is added. Such a margin is shorter than its axis.
    folds: bool = False

    def is_folded(self, axis: Axis) -> bool:
        return self.folds and axis.repeats_data and axis.boundary in MIRRORING

    @property
    def data_axes(self) -> list[Axis]:
        axes = self.problem.axes
        return [dataclasses.replace(a, boundary=VOID) if self.is_folded(a) else a for a in axes]

    @functools.cached_property
    def folded_terms(self) -> np.ndarray:
        """A row for each tap and each way that it reaches the data from the margins.

        It has the tap's number and place, and for each axis a sum c. The sum at c - i is added to
        output i. Where c is `UNMIRRORED`, it is the sum at i itself.
        """

        def mirrors(axis: Axis, place: int) -> list[int]:
            if not self.is_folded(axis) or place == axis.low:
                return [UNMIRRORED]
            edge_repeats = int(axis.boundary == "reflect")
            return [
                UNMIRRORED,
                -edge_repeats if place > axis.low else 2 * axis.size - 2 + edge_repeats,
            ]

        rows = [
            [tap, *place, *sums]
            for tap, place in enumerate(self.places.tolist())
            for sums in list(itertools.product(*map(mirrors, self.problem.axes, place)))[1:]
        ]
        return np.array(rows)

    @functools.cached_property
    def tile(self) -> Shape:
        return tuple(n * size for n, size in zip(self.threads, self.block, strict=True))

    @functools.cached_property
    def tiles(self) -> Shape:
        return tuple(map(team.ceil_div, self.problem.result_shape, self.tile))

    @property
    def places(self) -> np.ndarray:
        """The coordinates of each tap."""
        return np.stack(np.unravel_index(self.taps, self.problem.filter_shape), 1)

    @property
    def steps(self) -> np.ndarray:
        """The coordinates of each of a block's outputs, from its first."""
        spacing = [*[1] * (len(self.block) - 1), self.threads[-1]]
        return np.array(list(np.ndindex(self.block))) * spacing

    def reads(self, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The distinct elements that a block needs for some taps, in the order of their first use.

        With them, a row (output, element, tap) for each product.
        """
        numbers: dict[Shape, int] = {}
        terms = [
            (output, numbers.setdefault(tuple(element), len(numbers)), tap)
            for tap, elements in enumerate((places[:, None] + self.steps).tolist())
            for output, element in enumerate(elements)
        ]
        return np.array(list(numbers)), np.array(terms)

    @functools.cached_property
    def groups(self) -> list[np.ndarray]:
        """The places, cut into what a thread loads at once. A column's taps share most loads."""
        columns = np.split(self.places, np.flatnonzero(np.diff(self.places[:, -1])) + 1)
        most = GROUP_BYTES // self.problem.sum_type.itemsize
        groups: list[np.ndarray] = []
        for column in columns:
            parts = team.ceil_div(len(self.reads(column)[0]), 3 * most // 2)
            for part in np.array_split(column, min(parts, len(column))):
                if groups and len(self.reads(joined := np.vstack([groups[-1], part]))[0]) <= most:
                    groups[-1] = joined
                else:
                    groups.append(part)
        return groups

    @property
    def epilogue(self) -> Epilogue:
        return Epilogue(self.problem.sum_type, self.problem.result_type)

    @property
    def policy(self) -> team.TeamPolicy:
        return team.TeamPolicy(math.prod(self.tiles), math.prod(self.threads))

    @property
    def index_type(self) -> np.dtype:
        problem = self.problem
        # Reflections take a position's remainder by twice the size.
        extents = (axis.outputs + axis.taps + 2 * axis.size for axis in problem.axes)
        return team.index_type(
            *map(math.prod, (problem.data_shape, problem.result_shape)), *extents
        )
