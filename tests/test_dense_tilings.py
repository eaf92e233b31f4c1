"""The tensor-core kernels under random tilings, on a model of Hopper and on the GPU."""

import jax
import numpy as np
import pytest

from pallas_kernels import team
from pallas_kernels.dense import ring, weight_gradient
from tests import hopper_model
from tests.dense_cases import ROLES, as_function, on_hopper, random_pass, random_plan
from tests.helpers import assert_same, launches


@pytest.fixture
def model(monkeypatch):
    monkeypatch.setattr(team, "launch", hopper_model.launch)
    monkeypatch.setattr(weight_gradient, "add_up", lambda x, dtype, _: x.sum(0).astype(dtype))


def check_on_the_model(seed, role):
    rng = np.random.default_rng([seed, ROLES.index(role)])
    case, expected = random_pass(rng, role)
    f, operands = as_function(case, random_plan(rng, case, 20))
    assert_same(f(*operands), expected)


@pytest.mark.parametrize("role", ROLES)
@pytest.mark.parametrize("seed", range(20))
def test_on_the_model(seed, role, model):
    check_on_the_model(seed, role)


def test_the_model_notices_a_shifted_operand(model, monkeypatch):
    read = ring.Ring.read
    monkeypatch.setattr(ring.Ring, "read", lambda *args: read(*args) + team.ROW_BYTES)
    with pytest.raises(AssertionError):
        check_on_the_model(0, "y")


@on_hopper
@pytest.mark.gpu
@pytest.mark.races
@pytest.mark.parametrize("role", ROLES)
@pytest.mark.parametrize("seed", range(100, 140))
def test_on_the_gpu(seed, role):
    rng = np.random.default_rng([seed, ROLES.index(role)])
    case, expected = random_pass(rng, role)
    f, operands = as_function(case, random_plan(rng, case, 300))
    with team.kernel_settings():
        lowered = jax.jit(f).lower(*operands)
        assert launches(lowered)[0]
        assert_same(lowered.compile()(*operands), expected)
