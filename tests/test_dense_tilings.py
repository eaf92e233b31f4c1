"""The tensor-core kernels under random tilings, on a model of Hopper and on the GPU."""

import dataclasses

import jax
import numpy as np
import pytest

from pallas_kernels import team
from pallas_kernels.dense import plan, weight_gradient
from tests import hopper_model
from tests.dense_cases import random_pass
from tests.helpers import assert_same, launches

ROLES = "y", "x", "w"


def random_plan(rng, case, choices):
    """On a GPU of few cores, a team takes several tiles even of a small problem."""
    device = dataclasses.replace(team.ASSUMED_DEVICE, cores=int(rng.choice([1, 2, 3, 7])))
    tilings = plan.ranked(case.dense_problem(), device)[:choices]
    return plan.Plan(tilings[rng.integers(len(tilings))]), device


@pytest.mark.parametrize("role", ROLES)
@pytest.mark.parametrize("seed", range(20))
def test_on_the_model(seed, role, monkeypatch):
    rng = np.random.default_rng([seed, ROLES.index(role)])
    case, expected = random_pass(rng, role)
    chosen, device = random_plan(rng, case, 20)
    monkeypatch.setattr(team, "launch", hopper_model.launch)
    monkeypatch.setattr(
        weight_gradient, "add_up", lambda parts, dtype, _: parts.sum(0).astype(dtype)
    )
    assert_same(case.run(chosen, team.Target(device)), expected)


@pytest.mark.gpu
@pytest.mark.races
@pytest.mark.parametrize("role", ROLES)
@pytest.mark.parametrize("seed", range(100, 140))
def test_on_the_gpu(seed, role):
    rng = np.random.default_rng([seed, ROLES.index(role)])
    case, expected = random_pass(rng, role)
    chosen, device = random_plan(rng, case, 300)

    def compute(known, bias):
        traced = dataclasses.replace(case, arrays={**case.arrays, **known}, bias=bias)
        return traced.run(chosen, team.Target(device))

    operands = {name: x for name, x in case.arrays.items() if name != role}, case.bias
    with team.kernel_settings():
        lowered = jax.jit(compute).lower(*operands)
        assert launches(lowered)[0]
        assert_same(lowered.compile()(*operands), expected)
