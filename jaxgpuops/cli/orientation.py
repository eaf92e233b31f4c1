"""The demo's analysis: local orientation and coherence, by the structure tensor."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

import jaxgpuops as jgo
from jaxgpuops._core.choice import Implementation

SMOOTHING = 3.0  # The Gaussian's standard deviation, in pixels.

# Scharr's derivative is nearly isotropic, so it favours no orientation.
_ALONG_X = np.outer([3, 10, 3], [-1, 0, 1]) / 32
DERIVATIVES = np.stack([_ALONG_X, _ALONG_X.T]).astype(np.float32)

_BELL = np.exp(-0.5 * (np.arange(-9, 10) / SMOOTHING) ** 2)
GAUSSIAN = (_BELL / _BELL.sum()).astype(np.float32)


def pad_into_batch(images: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The batch, the heights and the widths. The padding is NaN, so any leak would show."""
    heights, widths = np.array([image.shape for image in images], np.int32).T
    batch = np.full((len(images), heights.max(), widths.max()), np.nan, np.float32)
    for slot, image in zip(batch, images, strict=True):
        slot[: image.shape[0], : image.shape[1]] = image
    return batch, heights, widths


def _analyse_one(
    image: jax.Array, height: jax.Array, width: jax.Array, implementation: Implementation
) -> tuple[jax.Array, jax.Array]:
    correlate = functools.partial(jgo.correlate, mode="same", implementation=implementation)

    slopes = jax.vmap(lambda taps: correlate(image, taps, boundary="nearest"))(DERIVATIVES)
    # The last row and column have seen the padding too.
    dx, dy = jgo.mask_padding(
        slopes, (height - 1, width - 1), (1, 2), implementation=implementation
    )

    products = jnp.stack([dx * dx, dx * dy, dy * dy])
    xx, xy, yy = correlate(correlate(products, GAUSSIAN, axes=1), GAUSSIAN, axes=2)
    tensors = jnp.stack([jnp.stack([xx, xy], -1), jnp.stack([xy, yy], -1)], -2)
    w, v = jgo.eigh(tensors, implementation=implementation)

    # The weaker eigenvector runs along the structure. Rows count down, and angles up.
    angle = jnp.arctan2(-v[..., 1, 0], v[..., 0, 0]) % np.pi
    coherence = (w[..., 1] - w[..., 0]) / (w[..., 1] + w[..., 0] + 1e-12)
    return angle, jnp.clip(coherence, 0, 1)


@functools.partial(jax.jit, static_argnames="implementation")
def analyse(
    batch: jax.Array, heights: jax.Array, widths: jax.Array, implementation: Implementation
) -> tuple[jax.Array, jax.Array]:
    """Each pixel's orientation, from 0 to pi, and its coherence, from 0 to 1."""
    return jax.vmap(functools.partial(_analyse_one, implementation=implementation))(
        batch, heights, widths
    )
