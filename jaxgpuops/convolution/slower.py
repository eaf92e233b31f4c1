"""The passes that "auto" leaves to lax, since cuDNN measured faster on them on an H200."""

import math

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgpuops.convolution import tf32
from jaxgpuops.convolution.kernels import Pass
from jaxgpuops.convolution.reference import is_too_long_for_lax
from pallas_kernels import team
from pallas_kernels.convolution.tensor_core import plan as tensor_core
from pallas_kernels.convolution.tensor_core.problem import Problem

WIDEST_GROUP = 32 * 32  # Weights at a tap. cuDNN takes 3 times as long at 24 x 24, and ties at 48.
# Below these a pass takes a few microseconds, of which a second launch or a padded copy is much.
FEWEST_POSITIONS = 2**15
FEWEST_STRIDED_POSITIONS = 2**13
FEWEST_TERMS = 2**11  # In each sum of a weight gradient.
FEWEST_DEPTHWISE_TERMS = 2**9
FEWEST_DEPTHWISE_RESULTS = 2**19

_SMALL = "lax is faster on so small a layer"


def why_slower(job: Pass, device: team.Device) -> str | None:
    layer, width = job.layer, job.layer.inputs * job.layer.outputs
    is_float = jnp.issubdtype(job.arrays[job.role].dtype, np.inexact)
    if not is_float or is_too_long_for_lax(job.role, layer):
        return None
    if width == 1:
        return None if job.activation else _why_slower_depthwise(job)
    if layer.is_channels_first_product:
        return "a matrix product needs no transposition of channels-first data, and our kernels do"
    if layer.groups == 1:
        problem = job.dense_problem() if team.Target(device).has_tensor_cores else None
        if problem and tensor_core.takes(problem):
            is_cut = tf32.may_be_cut(job.role, layer, problem.dtype)
            # Rounded copies cost lax its lead, and so does a trip through memory to an activation.
            if job.activation or (is_cut and tf32.is_worth_copies(layer, job.arrays)):
                return _why_too_padded(problem)
            return _why_slower_dense(problem) or _why_slower_narrow(job)
        return "lax is faster on a dense layer that our tensor-core kernels don't take"
    if width > WIDEST_GROUP or _has_tensor_core_groups(job):
        return "lax is faster on groups of this width"
    return None


def _positions(job: Pass) -> int:
    return math.prod(job.arrays["y"].shape[:-1])


def _why_slower_depthwise(job: Pass) -> str | None:
    """cuDNN has good kernels for small, plain filters."""
    layer, dtype = job.layer, job.arrays[job.role].dtype
    plain = all(a.stride == a.dilation == a.spread == 1 and not a.repeats_data for a in layer.axes)
    one_filter = math.prod(layer.batch_shape("w", job.arrays["w"])) == 1
    if not (plain and one_filter and 1 <= len(layer.axes) <= 2 and dtype.itemsize <= 4):
        return None
    side = max(axis.taps for axis in layer.axes)
    if job.role == "w":
        return _SMALL if side <= 7 and _positions(job) < FEWEST_DEPTHWISE_TERMS else None
    if side > 5 or len(layer.axes) == 1:
        return None
    if layer.groups < 8:  # We take up to 1.8 times as long.
        return "lax is faster on so few channels, which make narrow loads"
    fastest = job.role == "y" and dtype == np.float32 and side <= 3
    return _SMALL if fastest and job.arrays["y"].size < FEWEST_DEPTHWISE_RESULTS else None


def _why_slower_dense(problem: Problem) -> str | None:
    """A layer that the tensor-core kernels take."""
    axes = problem.layer_axes
    # Our lead comes from reusing a box across taps. Without that, we measure 0.75 to 1.25 of lax,
    # except on few inputs and on spread data, which cuDNN is slow on.
    meetings = math.prod(axis.taps / axis.stride for axis in axes)
    if meetings < 3 and not problem.folded and all(axis.spread == 1 for axis in axes):
        return "lax is about as fast where each pixel meets fewer than three taps"
    # Such a layer has few tiles, each with a long sum: 0.8 to 1.15 of lax's speed.
    positions = problem.batch * math.prod(axis.outputs for axis in axes)
    if len(axes) < 3 and positions < min(problem.layer_inputs, problem.layer_outputs):
        return "lax is faster on fewer positions than channels"
    return _why_too_padded(problem)


def _why_too_padded(problem: Problem) -> str | None:
    axes = problem.layer_axes
    positions = problem.batch * math.prod(axis.outputs for axis in axes)
    pixels = problem.batch * math.prod(axis.size for axis in axes)
    elements = pixels * problem.layer_inputs + positions * problem.layer_outputs
    if math.prod(problem.data_shape) + math.prod(problem.result_shape) > 2 * elements:
        return "padding the channels for the tensor cores would more than double the arrays"
    return None


def _why_slower_narrow(job: Pass) -> str | None:
    """A dense layer whose channels don't fill a row of the tensor cores' operands."""
    layer = job.layer
    if min(layer.inputs, layer.outputs) * job.arrays["x"].dtype.itemsize >= 128:
        return None
    strided = any(axis.stride > 1 for axis in layer.axes)  # cuDNN is slow on those.
    fewest = FEWEST_STRIDED_POSITIONS if strided else FEWEST_POSITIONS
    return _SMALL if _positions(job) < (FEWEST_TERMS if job.role == "w" else fewest) else None


def _has_tensor_core_groups(job: Pass) -> bool:
    """cuDNN has fast kernels for these groups alone, and takes 2 to 20 times ours on others."""
    layer, dtype = job.layer, job.arrays[job.role].dtype
    strided = any(axis.stride > 1 for axis in layer.axes)
    widths = (16, 32) if strided else (8, 16, 32)
    if layer.inputs != layer.outputs or layer.inputs not in widths:
        return False
    halves = all(array.dtype == dtype and dtype.itemsize == 2 for array in job.arrays.values())
    if job.role == "w":
        return halves and all(axis.dilation == 1 for axis in layer.axes)
    return halves or (dtype == np.float32 and lax.Precision.HIGHEST not in layer.precision)
