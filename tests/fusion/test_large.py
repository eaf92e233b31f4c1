"""Sizes that only a GPU can take, with 64-bit types off."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxgpuops as jgo
from tests.support.helpers import assert_same, much_memory

pytestmark = [pytest.mark.gpu, much_memory]


@pytest.mark.parametrize(("length", "size"), [(2**30 + 5, 3), (2**31 + 5, 1)])
def test_past_2_to_the_31_elements(length, size):
    """The first has staged results, and the second that many samples too."""
    last = np.arange(2, 2 + 2 * size, dtype=np.int8).reshape(2, size)
    x = jnp.concatenate([jnp.ones((length - 2, size), np.int8), last])
    y = jgo.fused_vmap(lambda x: x[::-1] * 3, implementation="pallas")(x)
    assert_same(lax.slice_in_dim(y, length - 2, length), last[:, ::-1] * np.int8(3))
    assert jax.jit(lambda y: (lax.slice_in_dim(y, 0, length - 2) == 3).all())(y)


def test_a_sum_of_more_than_2_to_the_31_terms():
    @jax.jit
    def gradient(x, w):
        f = jgo.fused_vmap(lambda x, w: x * w, (0, None), implementation="pallas")
        return jax.vjp(lambda w: f(x, w), w)[1](x)[0]

    x = jnp.concatenate([np.float16([1]), jnp.zeros(2**31, np.float16), np.float16([2, 4])])
    assert_same(gradient(x, np.float16(1)), np.float16(21))
