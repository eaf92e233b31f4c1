"""The kernel for tiny matrices: each thread reads one, runs `jacobi.py`, and stores in order."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels import team
from pallas_kernels.linalg.eigen import jacobi
from pallas_kernels.linalg.eigen.plan import RegisterPlan
from pallas_kernels.linalg.eigen.thread import Thread
from pallas_kernels.team import Buffer, Member, Value


def _ranks(values: list[Value]) -> list[Value]:
    """Each value's place in ascending order, which is a permutation even with ties."""
    ranks = [jnp.int32(i) for i in range(len(values))]
    for i, j in itertools.combinations(range(len(values)), 2):
        swapped = (values[j] < values[i]).astype(np.int32)
        ranks[i], ranks[j] = ranks[i] + swapped, ranks[j] - swapped
    return ranks


def eigh(
    plan: RegisterPlan, target: team.Target, inputs: dict[str, jax.Array], triangle: str | None
) -> list[jax.Array]:
    """Values, then vectors if planned, of the inputs "a" and, if it is there, "sizes".

    Reads triangle "L" or "U", or with None the mean of both.
    """
    n = plan.order

    def body(
        member: Member, a: Buffer, w: Buffer, v: Buffer | None = None, sizes: Buffer | None = None
    ) -> None:
        thread = Thread(member, plan.batch, n * n)
        size: Value = sizes and member.load(sizes, thread.index, thread.live)
        entries = thread.read(a, n * n)
        keys, values, columns = jacobi.decompose(
            member, entries, plan.dtype, size=size, triangle=triangle, vectors=plan.vectors
        )
        ranks = _ranks(keys)
        for value, rank in zip(values, ranks, strict=True):
            member.store(w, thread.index * n + rank, value, thread.live)
        if v is not None:
            thread.write_columns(v, n, columns, ranks)

    a = inputs["a"]
    outputs = {"w": jax.ShapeDtypeStruct(a.shape[:-1], team.part_type(a.dtype))}
    if plan.vectors:
        outputs["v"] = jax.ShapeDtypeStruct(a.shape, a.dtype)
    return team.launch(
        body, plan.policy, target, name="eigh_lane_jacobi", inputs=inputs, outputs=outputs
    )
