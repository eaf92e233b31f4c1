"""The products around a matrix function, for tiny matrices: one to a thread, in registers.

XLA takes a pass through memory for each product, which together cost several decompositions.
A matrix is a vector of its entries, row by row.
"""

import functools
import operator

import jax
import numpy as np

from pallas_kernels import team
from pallas_kernels.linalg.eigen.lanes import Lane
from pallas_kernels.linalg.eigen.plan import ProductPlan
from pallas_kernels.team import Buffer, Member, Value, conjugate


def from_basis(
    plan: ProductPlan, target: team.Target, inputs: dict[str, jax.Array]
) -> list[jax.Array]:
    """V diag(table) Vᴴ; or with a "direction", whose Hermitian part is E, V (table ∘ Vᴴ E V) Vᴴ."""
    n = plan.order
    rows, columns = np.divmod(np.arange(n * n), n)

    def body(
        member: Member, v: Buffer, table: Buffer, result: Buffer, direction: Buffer | None = None
    ) -> None:
        def entries(x: Value, row: np.ndarray | int, column: np.ndarray | int) -> Value:
            return member.take(x, np.ravel(row * n + column).tolist())

        def adjoint(x: Value) -> Value:
            return conjugate(entries(x, columns, rows))

        def hermitian(x: Value) -> Value:
            return x * 0.5 + adjoint(x) * 0.5

        def product(x: Value, y: Value) -> Value:
            terms = (entries(x, rows, k) * entries(y, k, columns) for k in range(n))
            return functools.reduce(operator.add, terms)

        lane = Lane(member, plan)
        basis = lane.read(v, n * n)
        if direction is None:
            left = basis * entries(lane.read(table, n), 0, columns)
        else:
            in_basis = product(adjoint(basis), product(lane.read(direction, n * n), basis))
            left = product(basis, in_basis * lane.read(table, n * n))
        # The table is real and symmetric, so this also takes the direction's Hermitian part.
        total = hermitian(product(left, adjoint(basis)))
        lane.write_columns(result, [entries(total, np.arange(n), j) for j in range(n)], range(n))

    outputs = {"result": jax.ShapeDtypeStruct(inputs["v"].shape, plan.dtype)}
    return team.launch(
        body, plan.policy, target, name="lane_products", inputs=inputs, outputs=outputs
    )
