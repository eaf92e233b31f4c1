"""A usual call of every public operation: its floating-point operands, and a function of them."""

import functools

import jax.numpy as jnp
import numpy as np

import jaxgpuops as jgo
from jaxgpuops import linalg, ndimage, signal, team
from tests.support.helpers import random

_rng = np.random.default_rng(0)
IMAGE, TAPS, ROW, X, W, BIAS, _ROOTS = (
    random(_rng, shape, "float32")
    for shape in [(5, 6), (3, 2), (3,), (2, 5, 2), (2, 3, 1), (2,), (2, 2, 2)]
)
DENSE = random(_rng, (3, 3, 2), "float32")
MATRICES = _ROOTS @ _ROOTS.swapaxes(1, 2) + np.eye(2, dtype="float32")[None]
LAYOUT = jgo.BlockedLayout("aB4b", IMAGE.shape)
BLOCKS = random(_rng, LAYOUT.physical_shape, "float32")
SIZES, LENGTHS = np.int32([2, 1]), np.int32([6, 0, 3, 1, 9])
CROSS = ndimage.generate_binary_structure(2, 1)
POLICY = team.TeamPolicy(5, 6)


def doubled(member, x, out):
    i = member.league_rank * member.team_size + member.team_rank
    member.store(out, i, 2 * member.load(x, i))


def square(member, x):
    return jnp.square(member.load(x, member.league_rank * member.team_size + member.team_rank))


def bent(matrix, vector):
    return jnp.tanh(matrix @ vector) * vector


@functools.cache
def fused_bent(**how):
    return jgo.fused_vmap(bent, (0, None), **how)


def _where_true(function, x, **how):
    return function(x, output=x.dtype, **how)


def _call(function, *operands, **options):
    """A keyword's array is an operand too if it holds floats."""
    named = [k for k, x in options.items() if isinstance(x, np.ndarray) and x.dtype.kind == "f"]

    def call(*arrays, **how):
        given = dict(zip(named, arrays[len(operands) :], strict=True))
        return function(*arrays[: len(operands)], **(options | given), **how)

    return call, (*operands, *(options[k] for k in named))


CALLS = {
    "correlate": _call(jgo.correlate, IMAGE, TAPS, mode="same", axes=[1, 0], boundary="reflect"),
    "convolve": _call(jgo.convolve, IMAGE, ROW, fill_value=1.5),
    "conv": _call(jgo.conv, X, W, BIAS, stride=2, padding=[(1, 2)]),
    "conv, activated": _call(jgo.conv, X, DENSE, ROW, padding="SAME", activation=jnp.tanh),
    "causal_conv": _call(
        jgo.causal_conv,
        X,
        W,
        BIAS,
        activation=jnp.tanh,
        segment_ids=np.int32([[0, 0, 1, 1, 1]] * 2),
        lengths=LENGTHS[2:4],
        state=_ROOTS,
    ),
    "conv_transpose": _call(jgo.conv_transpose, X, W, BIAS, padding="SAME", groups=2),
    "conv_general_dilated": _call(
        jgo.conv_general_dilated,
        X,
        DENSE,
        window_strides=(1,),
        padding="SAME",
        dimension_numbers=("NWC", "OWI", "NWC"),
    ),
    "eigh": _call(jgo.eigh, MATRICES, b=MATRICES[::-1], sizes=SIZES),
    "eigvalsh": _call(jgo.eigvalsh, MATRICES, subset_by_index=(0, 1)),
    "sqrtmh": _call(jgo.sqrtmh, MATRICES, sizes=SIZES),
    "inv_sqrtmh": _call(jgo.inv_sqrtmh, MATRICES, floor=0.5),
    "logmh": _call(jgo.logmh, MATRICES, sizes=SIZES),
    "powmh": _call(jgo.powmh, MATRICES, p=0.3),
    "expmh": _call(jgo.expmh, MATRICES),
    "project_psd": _call(jgo.project_psd, _ROOTS),
    "funmh": _call(
        lambda a, t, **how: jgo.funmh(a, lambda w, t: jnp.tanh(t * w), t, **how), MATRICES, BIAS
    ),
    "linalg.cholesky": _call(linalg.cholesky, MATRICES, upper=True),
    "linalg.solve": _call(linalg.solve, MATRICES, BIAS),
    "linalg.inv": _call(linalg.inv, _ROOTS),
    "linalg.solve_triangular": _call(linalg.solve_triangular, MATRICES, _ROOTS, trans="T"),
    "linalg.cho_solve": _call(
        lambda c, b, **how: linalg.cho_solve((c, True), b, **how), MATRICES, BIAS
    ),
    "linalg.det": _call(linalg.det, IMAGE[:4, :4]),
    "linalg.slogdet": _call(linalg.slogdet, _ROOTS),
    "linalg.qr": _call(linalg.qr, X),
    "linalg.svd": _call(linalg.svd, _ROOTS, proper=True),
    "linalg.svdvals": _call(linalg.svdvals, TAPS),
    "linalg.polar": _call(linalg.polar, TAPS),
    "linalg.pinv": _call(linalg.pinv, _ROOTS, rtol=1e-3),
    "linalg.lstsq": _call(lambda a, b, **how: linalg.lstsq(a, b, **how)[0], TAPS, ROW),
    "fused_vmap": _call(lambda *xs, **how: fused_bent(**how)(*xs), MATRICES, BIAS),
    "mask_padding": _call(jgo.mask_padding, IMAGE, lengths=LENGTHS, fill_value=-1.0),
    "to_blocked": _call(jgo.to_blocked, IMAGE, layout=LAYOUT),
    "from_blocked": _call(jgo.from_blocked, BLOCKS, layout=LAYOUT),
    "zero_pad": _call(jgo.zero_pad, BLOCKS, layout=LAYOUT),
    "signal.convolve": _call(signal.convolve, TAPS, IMAGE),
    "signal.correlate": _call(signal.correlate, IMAGE, TAPS, mode="valid"),
    "signal.convolve2d": _call(signal.convolve2d, IMAGE, TAPS, mode="same", boundary="symm"),
    "signal.correlate2d": _call(signal.correlate2d, TAPS, IMAGE, mode="valid"),
    "signal.oaconvolve": _call(signal.oaconvolve, IMAGE, TAPS),
    "signal.fftconvolve": _call(signal.fftconvolve, IMAGE, TAPS, axes=(0, 1)),
    "ndimage.convolve": _call(ndimage.convolve, IMAGE, TAPS, mode="constant", cval=2.0),
    "ndimage.correlate": _call(ndimage.correlate, IMAGE, TAPS, origin=(1, 0)),
    "ndimage.convolve1d": _call(ndimage.convolve1d, IMAGE, ROW, axis=0),
    "ndimage.correlate1d": _call(ndimage.correlate1d, IMAGE, weights=[1, -2, 1], mode="wrap"),
    "ndimage.gaussian_filter": _call(ndimage.gaussian_filter, IMAGE, sigma=(0.5, 0.3)),
    "ndimage.gaussian_filter1d": _call(
        ndimage.gaussian_filter1d, IMAGE, sigma=np.array(0.7, "float32"), radius=1
    ),
    "ndimage.gaussian_gradient_magnitude": _call(
        ndimage.gaussian_gradient_magnitude, IMAGE, sigma=0.5, radius=1
    ),
    "ndimage.gaussian_laplace": _call(ndimage.gaussian_laplace, IMAGE, sigma=0.5, radius=1),
    "ndimage.uniform_filter": _call(ndimage.uniform_filter, IMAGE, size=3),
    "ndimage.uniform_filter1d": _call(ndimage.uniform_filter1d, IMAGE, size=2),
    "ndimage.sobel": _call(ndimage.sobel, IMAGE, axis=0),
    "ndimage.prewitt": _call(ndimage.prewitt, IMAGE),
    "ndimage.laplace": _call(ndimage.laplace, IMAGE),
    "signal.medfilt": _call(signal.medfilt, X),
    "signal.medfilt2d": _call(signal.medfilt2d, IMAGE, kernel_size=(3, 1)),
    "ndimage.median_filter": _call(ndimage.median_filter, IMAGE, size=3),
    "ndimage.rank_filter": _call(ndimage.rank_filter, IMAGE, rank=1, footprint=CROSS),
    "ndimage.percentile_filter": _call(ndimage.percentile_filter, IMAGE, percentile=30, size=2),
    "ndimage.minimum_filter": _call(ndimage.minimum_filter, IMAGE, size=(2, 3)),
    "ndimage.maximum_filter": _call(ndimage.maximum_filter, IMAGE, footprint=CROSS),
    "ndimage.minimum_filter1d": _call(ndimage.minimum_filter1d, IMAGE, size=3, axis=0),
    "ndimage.maximum_filter1d": _call(
        ndimage.maximum_filter1d, IMAGE, size=2, mode="constant", cval=np.array(1, "float32")
    ),
    "ndimage.grey_erosion": _call(ndimage.grey_erosion, IMAGE, structure=TAPS),
    **{
        f"ndimage.{name}": _call(getattr(ndimage, name), IMAGE, size=2)
        for name in ndimage.__all__
        if name.startswith(("grey", "morph", "white", "black")) and name != "grey_erosion"
    },
    **{
        f"ndimage.{name}": _call(functools.partial(_where_true, getattr(ndimage, name)), IMAGE)
        for name in ndimage.__all__
        if name.startswith("binary")
    },
    "team.parallel_for": _call(
        lambda x, **how: team.parallel_for(doubled, POLICY, x, out_shape=x, **how), IMAGE
    ),
    "team.parallel_reduce": _call(
        lambda x, **how: team.parallel_reduce(square, POLICY, x, **how), IMAGE
    ),
}
