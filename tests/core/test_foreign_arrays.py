"""Arrays that other programs made: big-endian frames, and views into another library's memory."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.ndimage

import jaxgpuops as jgo
from tests.support.helpers import assert_same, whole_numbers


def test_a_list_of_big_endian_frames(any_implementation):
    x = whole_numbers(np.random.default_rng(0), (2, 3, 4))
    frames, how = list(x.astype(">f4")), {"implementation": any_implementation}
    assert_same(jgo.ndimage.sobel(frames, **how), scipy.ndimage.sobel(x))
    mixed = jax.jit(lambda first: jgo.correlate((first, frames[1]), [2.0], **how))(x[0])
    assert_same(mixed, 2 * x)


@pytest.mark.gpu
@pytest.mark.parametrize("n", [4, 3], ids=["64 bytes in", "36 bytes in"])
def test_a_view_into_a_pytorch_tensor(n):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs PyTorch with CUDA")
    a = np.random.default_rng(0).standard_normal((1025, n, n), np.float32)
    a += a.mT
    view = jnp.from_dlpack(torch.from_numpy(a).cuda()[1:])
    assert view.unsafe_buffer_pointer() % 256
    results = [
        jgo.eigh(view, implementation="pallas"),
        jgo.eigh(view, implementation="pallas"),  # By now, it is a repeated call.
        jgo.eigh.__wrapped__(view, implementation="pallas"),
        jax.jit(jgo.eigh)(jax.device_put(view, may_alias=False)),  # The manual's mend for jit.
    ]
    for result in results:
        np.testing.assert_allclose(result.eigenvalues, np.linalg.eigvalsh(a[1:]), atol=1e-5)
    assert_same(jgo.correlate(view, [2.0], implementation="pallas"), 2 * a[1:])
