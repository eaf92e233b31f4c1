"""The eigensolver's scratch, and where a slot's part of it is."""

from typing import Literal

from pallas_kernels import team
from pallas_kernels.linalg.eigen.columns.crew import Crew
from pallas_kernels.linalg.eigen.columns.layout import Layout
from pallas_kernels.team import Value

# What a crew leaves beside the tridiagonal matrix: nothing more, the reflections, or the vectors.
Product = Literal["values", "reflectors", "vectors"]


def buffers(layout: Layout, leaves: Product) -> dict[str, team.Scratch]:
    n, slots, real = layout.columns, layout.slots, team.part_type(layout.dtype)
    # Some come in two sides, so that one can be written while the other is still being read.
    scratch = {
        **layout.matrix_scratch,
        "products": layout.column_scratch(2),
        "tridiagonal": team.Scratch((n, slots, 2), real),
        **layout.join_scratch,
    }
    if leaves != "values":
        # Each reflection's tau, and then each row's scale in QL.
        scratch["row_factors"] = team.Scratch((n, slots), layout.dtype)
    if leaves == "vectors":
        scratch["rotations"] = team.Scratch((2, n, slots, 2), real)
    return scratch


def product_start(crew: Crew, step: Value) -> Value:
    """In "products", whose sides the steps of the reduction use in turn."""
    return crew.layout.columns_start(crew.slot, 2) + (step & 1) * crew.layout.height


def row_factor_place(crew: Crew, row: Value) -> Value:
    return row * crew.layout.slots + crew.slot
