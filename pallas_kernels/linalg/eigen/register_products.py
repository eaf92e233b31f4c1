"""The products around a matrix function, for tiny matrices: one to a thread, in registers.

XLA takes a pass through memory for each product, which together cost several decompositions.
"""

import jax

from pallas_kernels import team
from pallas_kernels.linalg.eigen.plan import ProductPlan
from pallas_kernels.linalg.thread import Thread
from pallas_kernels.team import Buffer, Member


def from_basis(
    plan: ProductPlan, target: team.Target, inputs: dict[str, jax.Array]
) -> list[jax.Array]:
    """V diag(table) Vᴴ; or with a "direction", whose Hermitian part is E, V (table ∘ Vᴴ E V) Vᴴ."""
    n = plan.order

    def body(
        member: Member, v: Buffer, table: Buffer, result: Buffer, direction: Buffer | None = None
    ) -> None:
        thread = Thread(member, plan.batch, n * n)
        basis = thread.read(v, n, n)
        if direction is None:
            left = basis.times_diagonal(thread.read(table, 1, n))
        else:
            in_basis = basis.adjoint() @ (thread.read(direction, n, n) @ basis)
            left = basis @ (in_basis * thread.read(table, n, n))
        total = left @ basis.adjoint()
        # The table is real and symmetric, so this also takes the direction's Hermitian part.
        thread.write(result, total * 0.5 + total.adjoint() * 0.5)

    outputs = {"result": jax.ShapeDtypeStruct(inputs["v"].shape, plan.dtype)}
    return team.launch(
        body, plan.policy, target, name="lane_products", inputs=inputs, outputs=outputs
    )
