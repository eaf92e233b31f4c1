import jax
import pytest


@pytest.fixture
def as_users_have_it(x64):
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield
