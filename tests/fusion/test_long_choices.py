"""A long run's comparisons and selects are inline PTX, which must mean what lax's do."""

import operator

import jax.numpy as jnp
import numpy as np
import pytest

import jaxgpuops as jgo
from pallas_kernels.team.compiler.straight_line import MOST_PLAIN_CHOICES
from tests.support.helpers import assert_same, random, run

RELATIONS = operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge


def choices(a, b, where=jnp.where):
    return sum(relation(a, b).astype(np.int32) << i for i, relation in enumerate(RELATIONS)), where(
        a < b, a, b
    )


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "uint32", "int64", "uint64"])
def test_every_relation_and_type(dtype, x64):
    rng = np.random.default_rng(0)
    values = random(rng, (8,), dtype)
    if values.dtype.kind == "f":
        values[:4] = np.nan, np.inf, 0.0, -0.0
    a, b = rng.choice(values, (2, 100, MOST_PLAIN_CHOICES // len(RELATIONS)))
    found = run(
        lambda *xs, **how: jgo.fused_vmap(choices, **how)(*xs), a, b, implementation="pallas"
    )
    for actual, expected in zip(found, choices(a, b, np.where), strict=True):
        assert_same(actual, expected)
