"""A small call of each primitive, for the tests of what the factory gives them all."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxgpuops as jgo
from tests.support.helpers import random

TAPS = np.float32([1, -2, 3])
DEPTHWISE = np.stack([TAPS, TAPS[::-1]])[..., None]
BLOCKED = jgo.BlockedLayout("A2a", (3,))
X = random(np.random.default_rng(0), (8, 2, 2), "float32")


def deformed(a):
    return jnp.tanh(a) * a.sum() - a


# Each maps a batch of 2 x 2 matrices to another.
OPERATIONS = {
    "correlate": lambda x, **how: jgo.correlate(x, TAPS, "same", boundary="reflect", **how),
    "gaussian_filter": lambda x, **how: jgo.ndimage.gaussian_filter(
        x, 1, radius=1, axes=(-2, -1), **how
    ),
    "median_filter": lambda x, **how: jgo.ndimage.median_filter(x, 3, axes=(-2, -1), **how),
    "grey_dilation": lambda x, **how: jgo.ndimage.grey_dilation(
        x, structure=TAPS / 4, mode="constant", axes=-1, **how
    ),
    "conv": lambda x, **how: jgo.conv(x, DEPTHWISE, TAPS[:2], padding="SAME", **how),
    "conv_transpose": lambda x, **how: jgo.conv_transpose(x, DEPTHWISE, padding=1, groups=2, **how),
    "activation": lambda x, **how: jgo.conv(
        x, DEPTHWISE, TAPS[:2], padding="SAME", activation=jax.nn.silu, **how
    ),
    "causal_conv": lambda x, **how: jnp.add(
        *jgo.causal_conv(
            x,
            DEPTHWISE,
            activation=jax.nn.silu,
            segment_ids=(x[..., 0] > 0).astype(np.int32),
            lengths=1 + (x[:, 0, 1] > 0).astype(np.int32),
            state=x,
            return_state=True,
            **how,
        )
    ),
    "eigh": lambda x, **how: jgo.eigh(x, **how).eigenvectors,
    "expmh": jgo.expmh,
    "solve": lambda x, **how: jgo.linalg.solve(jnp.where(np.eye(2, dtype=bool), 9, x), x, **how),
    "fused_vmap": lambda x, **how: jgo.fused_vmap(deformed, **how)(x),
    "mask_padding": lambda x, **how: jgo.mask_padding(x, 1, **how),
    "zero_pad": lambda x, **how: jax.vmap(lambda y: jgo.zero_pad(y, BLOCKED, **how))(x),
}


def gradient_of(f):
    return jax.grad(lambda x: jnp.sin(f(x)).sum())


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)
