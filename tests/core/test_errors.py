"""Bad input is refused while tracing, by the argument's name and value."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgpuops as jgo
from jaxgpuops import ndimage

X, K, SQUARE = np.ones((4, 5), np.float32), np.ones(3, np.float32), np.eye(2, dtype=np.float32)
IMAGES, WEIGHTS = np.ones((2, 5, 5, 6), np.float32), np.ones((4, 3, 3, 3), np.float32)
LAYOUT = jgo.BlockedLayout("A4a", (5,))
conv = functools.partial(jgo.conv, IMAGES, WEIGHTS)
conv_transpose = functools.partial(jgo.conv_transpose, IMAGES[..., :4], WEIGHTS)
general = functools.partial(
    jgo.conv_general_dilated,
    IMAGES,
    WEIGHTS,
    window_strides=(1, 1),
    padding="SAME",
    dimension_numbers=("NHWC", "OHWI", "NHWC"),
    feature_group_count=2,
)

BAD_CALLS = [
    (lambda: jgo.correlate(X, K, "middle"), ValueError, "mode='middle'.*'full'"),
    (lambda: jgo.correlate(X, K, boundary="edge"), ValueError, "boundary='edge'.*'nearest'"),
    (lambda: jgo.correlate(X, K, method="fast"), ValueError, "method='fast'.*'direct'"),
    (lambda: jgo.convolve([1, 2], [1], method="fft"), TypeError, 'method="fft".*int32.*"direct"'),
    (lambda: jgo.correlate(X, K, implementation="triton"), ValueError, "implementation='triton'"),
    (lambda: jgo.convolve([1, 2], [1, 10, 100, 1000], "valid"), ValueError, "4 taps.*2 elements"),
    (lambda: jgo.correlate(K, X), ValueError, r"kernel has shape \(4, 5\).*vmap"),
    (lambda: jgo.correlate(X, K, axes=2), ValueError, "axes=2 is out of range"),
    (lambda: jgo.correlate(X, K, axes=(0, 1)), ValueError, r"axes=\(0, 1\) does not match"),
    (lambda: jgo.correlate(X, X, axes=(1, -1)), ValueError, "repeats"),
    (lambda: jgo.correlate(X, K, axes=0.5), TypeError, "axes=0.5"),
    (lambda: jax.jit(lambda a: jgo.correlate(X, K, axes=a))(0), TypeError, "axes=.*static"),
    (lambda: jgo.correlate([], K, boundary="wrap"), ValueError, "empty.*boundary='wrap'"),
    (lambda: jgo.correlate("text", K), TypeError, "x='text'"),
    (lambda: jgo.correlate(X, [[1], [1, 2]]), TypeError, "kernel="),
    (lambda: jgo.correlate(X.astype(jnp.float8_e5m2), K), TypeError, "x has dtype float8_e5m2"),
    (
        lambda: jgo.correlate(X, K, preferred_element_type=np.int32),
        TypeError,
        "preferred_element_type=int32",
    ),
    (
        lambda: jgo.correlate(X, K, preferred_element_type="wide"),
        TypeError,
        "preferred_element_type='wide'",
    ),
    (lambda: jgo.correlate(X, K, fill_value=[1, 2]), TypeError, r"fill_value=\[1, 2\]"),
    (lambda: jgo.correlate(X, K, fill_value=1j), ValueError, "fill_value=1j.*float32"),
    (lambda: jgo.correlate([1, 2], [1], fill_value=0.5), ValueError, "fill_value=0.5.*int32"),
    (lambda: jgo.signal.convolve(X, K), ValueError, r"in1 has shape \(4, 5\).*number of axes"),
    (lambda: jgo.signal.correlate(X, X.T, "valid"), ValueError, 'mode="valid".*fit inside'),
    (lambda: jgo.signal.convolve(K, K, method="fast"), ValueError, "method='fast'"),
    (lambda: jgo.signal.convolve2d(K, K), ValueError, r"in1 has shape \(3,\).*matrix"),
    (lambda: jgo.signal.convolve2d(X, X, boundary="edge"), ValueError, "boundary='edge'.*'symm'"),
    (lambda: jgo.signal.correlate2d(X, X, fillvalue=1j), ValueError, "fillvalue=1j"),
    (lambda: jgo.convolve(X, X, boundary=["wrap"]), ValueError, "1 entries for 2 filtered axes"),
    (lambda: jgo.convolve(X, X, boundary=("wrap", "edge")), ValueError, "boundary='edge'"),
    (lambda: jgo.signal.fftconvolve(X, X.T, axes=0), ValueError, "don't broadcast on axis 1"),
    (lambda: jgo.signal.fftconvolve(X, X, axes=()), ValueError, r"axes=\(\) is empty"),
    (lambda: ndimage.sobel(X, mode="edge"), ValueError, "mode='edge'.*'grid-wrap'"),
    (lambda: ndimage.sobel(X, mode=["wrap"] * 3), ValueError, "mode=.*3 entries for 2 axes"),
    (lambda: ndimage.sobel(X, 2), ValueError, "axis=2 is out of range for input"),
    (lambda: ndimage.laplace(X, X), TypeError, "output is an array.*dtype"),
    (lambda: ndimage.laplace(X, "wide"), TypeError, "output='wide'"),
    (lambda: ndimage.laplace(X, cval=1j), ValueError, "cval=1j"),
    (lambda: ndimage.convolve(X, K), ValueError, r"weights has shape \(3,\).*2 axes"),
    (lambda: ndimage.convolve1d(X, []), ValueError, r"weights has shape \(0,\)"),
    (lambda: ndimage.convolve1d(X, K, origin=2), ValueError, "origin=2.*-1 to 1"),
    (lambda: ndimage.uniform_filter(X, 2.5), TypeError, "size=2.5.*integer"),
    (lambda: ndimage.uniform_filter1d(X, 0), ValueError, "size=0.*1 or more"),
    (lambda: ndimage.gaussian_filter(X, 1, -1), ValueError, "order=-1"),
    (lambda: ndimage.gaussian_filter1d(X, -1), ValueError, "sigma=-1.*0 or more"),
    (lambda: ndimage.gaussian_filter(X, np.nan), ValueError, "sigma=nan"),
    (lambda: ndimage.gaussian_filter(X, 1, radius=-2), ValueError, "radius=-2"),
    (lambda: ndimage.gaussian_filter(X, 1, radius=2**31), ValueError, "radius=2147483648.*at most"),
    (lambda: ndimage.uniform_filter(X, 2**31), ValueError, "size=2147483648.*at most"),
    (lambda: ndimage.gaussian_filter(X, 1, truncate=-1), ValueError, "truncate=-1"),
    (lambda: jax.jit(ndimage.gaussian_filter)(X, 1.0), ValueError, "sigma is traced.*radius"),
    (lambda: jgo.conv(X, WEIGHTS), ValueError, r"x has shape \(4, 5\).*\(N, \*spatial"),
    (lambda: jgo.conv(IMAGES, WEIGHTS[0]), ValueError, r"w has shape \(3, 3, 3\).*2 spatial"),
    (lambda: jgo.conv(IMAGES[..., :5], WEIGHTS), ValueError, "5 channels.*groups of 3"),
    (lambda: jgo.conv(IMAGES, WEIGHTS[:3]), ValueError, "3 output channels.*multiple of 2"),
    (lambda: conv(K), ValueError, r"bias has shape \(3,\).*\(4,\)"),
    (lambda: conv(stride=0), ValueError, "stride=0.*use 1 to"),
    (lambda: conv(dilation=2**70), ValueError, f"dilation={2**70}.*use 1 to"),
    (lambda: conv(stride=1.0), TypeError, "stride=1.0.*integer"),
    (lambda: jax.jit(lambda s: conv(stride=s))(1), TypeError, "stride=.*static"),
    (lambda: conv(dilation=(1, 2, 3)), ValueError, r"dilation=\(1, 2, 3\).*2 spatial"),
    (lambda: conv(padding="FULL"), ValueError, "padding='FULL'.*'CAUSAL'"),
    (lambda: conv(padding=[(1, 1)]), ValueError, r"padding=\[\(1, 1\)\].*2 spatial"),
    (lambda: conv(padding=None), TypeError, "padding=None"),
    (lambda: conv(boundary="edge"), ValueError, "boundary='edge'.*'nearest'"),
    (lambda: conv(precision="best"), ValueError, "precision='best'.*highest"),
    (lambda: conv(preferred_element_type=np.int32), TypeError, "preferred_element_type=int32"),
    (
        lambda: jgo.conv(IMAGES[:, :0], WEIGHTS, padding=2, boundary="wrap"),
        ValueError,
        "empty.*boundary='wrap'",
    ),
    (lambda: jgo.conv_transpose(IMAGES, WEIGHTS), ValueError, "y has 6 channels.*for 4"),
    (lambda: conv_transpose(groups=3), ValueError, "groups=3.*multiple of 3"),
    (lambda: conv_transpose(groups=0), ValueError, "groups=0"),
    (lambda: conv_transpose(K, groups=2), ValueError, r"bias has shape \(3,\).*\(6,\)"),
    (lambda: conv_transpose(padding=9), ValueError, "padding=9 .*less padding"),
    (
        lambda: conv_transpose(stride=2, output_shape=(13, 12)),
        ValueError,
        r"output_shape=\(13, 12\).*\(11, 11\)",
    ),
    (lambda: general(window_strides=(1, 0)), ValueError, r"window_strides=\(1, 0\)"),
    (lambda: general(lhs_dilation=(2, 2)), ValueError, "padding='SAME'.*lhs_dilation"),
    (lambda: general(feature_group_count=3), ValueError, "feature_group_count=3"),
    (lambda: general(batch_group_count=2), ValueError, "batch_group_count=2.*one of them"),
    (lambda: general(dimension_numbers=("NHWC",) * 3), ValueError, "dimension_numbers=.*HWIO"),
    (lambda: jgo.eigh(X), ValueError, r"a has shape \(4, 5\).*square"),
    (lambda: jgo.eigvalsh(K), ValueError, r"a has shape \(3,\)"),
    (lambda: jgo.eigh(SQUARE.astype(np.float16)), TypeError, "float16.*float32"),
    (lambda: jgo.eigh(SQUARE, "X"), ValueError, "UPLO='X'"),
    (lambda: jgo.eigh(SQUARE, None, "no"), TypeError, "symmetrize_input='no'"),
    *(
        (lambda s=subset: jgo.eigh(SQUARE, subset_by_index=s), kind, r"subset_by_index=.*start")
        for kind, subsets in [
            (ValueError, [(0, 3), (1, 1), (-1, 2)]),
            (TypeError, [1, (0, 1.0), (0,)]),
        ]
        for subset in subsets
    ),
    (lambda: jgo.eigh(SQUARE, repeated_within=-1), ValueError, "repeated_within=-1.*1e-5"),
    (lambda: jgo.eigvalsh(SQUARE, repeated_within=np.nan), ValueError, "repeated_within=nan"),
    (lambda: jgo.eigh(SQUARE, repeated_within=[0.1]), TypeError, r"repeated_within=\[0.1\]"),
    (lambda: jax.jit(jgo.eigh)(SQUARE, repeated_within=0.1), TypeError, "repeated_within=.*static"),
    (lambda: jgo.eigh(SQUARE, b=np.eye(3)), ValueError, r"b has shape \(3, 3\)"),
    (lambda: jgo.eigh([SQUARE] * 2, b=[SQUARE] * 3), ValueError, "b has shape.*broadcast"),
    (lambda: jgo.eigh(SQUARE, b=SQUARE.astype(jnp.bfloat16)), TypeError, "b has dtype bfloat16"),
    (lambda: jgo.eigh(SQUARE, sizes=1.5), TypeError, "sizes has dtype float32"),
    (lambda: jgo.eigh(SQUARE, sizes=[1, 2]), ValueError, r"sizes has shape \(2,\)"),
    (lambda: jgo.sqrtmh(X), ValueError, r"a has shape \(4, 5\).*square"),
    (lambda: jgo.logmh(SQUARE, floor=K), ValueError, r"floor has shape \(3,\)"),
    (lambda: jgo.powmh(SQUARE, 1j), TypeError, "p has dtype complex64"),
    (lambda: jgo.expmh(SQUARE, implementation="fast"), ValueError, "implementation='fast'"),
    (lambda: jgo.funmh(SQUARE, "exp"), TypeError, "f must be a function"),
    (lambda: jgo.funmh(SQUARE, lambda w: w * jnp.ones(2)), ValueError, r"not elementwise.*\(2,\)"),
    (lambda: jgo.funmh(SQUARE, lambda w: (w, w)), ValueError, "not elementwise.*not one number"),
    *(
        (lambda f=f: jgo.funmh(SQUARE, f), ValueError, "is not elementwise.*call eigh")
        for f in (jnp.sort, jnp.cumsum, jax.nn.softmax, lambda w: w / w[-1], lambda w: w / len(w))
    ),
    (lambda: jgo.funmh(SQUARE, lambda w: w / jnp.median(w)), ValueError, "not elementwise.*rank"),
    (lambda: jgo.sqrtmh(SQUARE, relative_floor=1j), TypeError, "relative_floor has dtype complex"),
    (lambda: jgo.logmh(SQUARE, relative_floor=[1, 2]), ValueError, "relative_floor has shape"),
    (lambda: jgo.funmh(SQUARE, lambda w: w / w.sum()), ValueError, "f=.*elementwise"),
    (lambda: jgo.funmh(SQUARE, jnp.linalg.norm), ValueError, "f=.*elementwise"),
    (lambda: jgo.funmh(SQUARE, np.sqrt), TypeError, "f=.*jax.numpy"),
    (lambda: jgo.funmh(SQUARE, jnp.add, K), ValueError, r"args\[0\] has shape \(3,\)"),
    (lambda: jgo.mask_padding(X, [1, 2]), ValueError, r"lengths has shape \(2,\).*\(4,\)"),
    (lambda: jgo.mask_padding(X, [1] * 4, 0), ValueError, r"lengths has shape \(4,\)"),
    (lambda: jgo.mask_padding(X, [1.0] * 4), TypeError, "lengths has dtype float32"),
    (lambda: jgo.mask_padding(K, 2), ValueError, "axis=1 is out of range"),
    (lambda: jgo.mask_padding(X, 2, (0, 1)), ValueError, "lengths=2 does not match axis"),
    (lambda: jgo.mask_padding(np.uint8(X), 2, fill_value=-1), ValueError, "fill_value=-1.*uint8"),
    (lambda: jgo.zero_pad(X, "A4a"), TypeError, "layout='A4a'.*BlockedLayout"),
    (lambda: jgo.zero_pad(X, LAYOUT), ValueError, r"y has shape \(4, 5\).*is \(2, 4\)"),
    (lambda: jgo.from_blocked(K, LAYOUT), ValueError, r"y has shape \(3,\).*is \(2, 4\)"),
    (lambda: jgo.to_blocked(X, LAYOUT), ValueError, r"x has shape \(4, 5\).*is \(5,\)"),
    (lambda: jgo.explain(jgo.eigh, SQUARE, device="Z80"), ValueError, "device='Z80'.*H100"),
    (
        lambda: jgo.mask_padding(X.astype(jnp.float8_e4m3fn), 2, fill_value=np.inf),
        ValueError,
        "fill_value=inf",
    ),
    (
        lambda: jgo.correlate(jnp.ones(jax.export.symbolic_shape("n")), K, "valid"),
        ValueError,
        "size n in x",
    ),
    (lambda: jgo.explain(SQUARE), TypeError, "f must be a function"),
]


@pytest.mark.parametrize(("call", "kind", "message"), BAD_CALLS)
def test_bad_input(call, kind, message):
    with pytest.raises(kind, match=message):
        jax.eval_shape(call)
