"""Which layers go to the tensor cores, and that every tiling offered for one can launch."""

import dataclasses
import functools
import math

import jax
import numpy as np
import pytest

import jaxgpuops as jgo
from pallas_kernels import team
from pallas_kernels.convolution.tensor_core import plan
from pallas_kernels.convolution.tensor_core.tiling import LONGEST_TF32_SUM
from tests.support.conv_checks import all_passes
from tests.support.dense_cases import REAL_LAYERS, ROLES, as_pass, dense_layer, square

LAYER = square(32, 28, 64, 128, 3)
GENERAL_KERNELS = {"rolling", "tiled", "global"}


def explain(layer=LAYER, dtype="bfloat16", device="H100", **options):
    shapes = layer.x_shape, layer.w_shape, layer.w_shape[:1], layer.y_shape
    operands = (jax.ShapeDtypeStruct(shape, dtype) for shape in shapes)
    return jgo.explain(all_passes, *operands, device=device, **{**layer.options, **options})


def kernels(*args, **kwargs):
    return {step.kernel for step in explain(*args, **kwargs)}


@pytest.mark.quick("3x3", "pointwise", "shortcut", "first")
@pytest.mark.parametrize("name", REAL_LAYERS)
def test_every_pass_of_a_real_layer_uses_the_tensor_cores(name):
    steps = explain(*REAL_LAYERS[name], implementation="pallas")
    assert [step.kernel for step in steps] == ["implicit_gemm"] * 3
    assert all("tile" in step.plan and "sums of 64x" in step.plan for step in steps)
    assert ("folded" in steps[0].reason) == (name == "first")
    assert ("TF32" in steps[0].reason) == (name == "tf32")


@pytest.mark.parametrize(
    "obstacle",
    [
        {"device": "A100"},
        {"device": "B200"},
        {"dtype": "float32", "precision": "highest"},
        {"dtype": "float32", "precision": ("default", "highest")},
        {"dtype": "complex64"},
        {"layer": square(32, 28, 3, 5, 3)},
        {"layer": square(1, 2000, 16, 16, 1025, rank=1)},
        {"layer": square(2, 60, 64, 64, 7, stride=6)},
    ],
    ids=str,
)
def test_what_the_tensor_cores_do_not_take(obstacle):
    if not team.named_device(obstacle.get("device", "H100")).supported:
        pytest.skip("this JAX has no kernels for it")
    assert kernels(**obstacle) == {"reference"}
    assert kernels(**obstacle, implementation="pallas") <= GENERAL_KERNELS


def test_a_repeating_boundary_and_the_interpreter_use_the_general_kernels():
    assert explain(boundary="wrap", implementation="pallas")[0].kernel in GENERAL_KERNELS
    assert kernels(implementation="interpret") <= GENERAL_KERNELS


@pytest.mark.parametrize(
    ("precision", "kernel"),
    [("default", "implicit_gemm"), ("tensorfloat32", "implicit_gemm"), ("float32", "reference")],
)
def test_tf32_follows_the_default_precision(precision, kernel):
    with jax.default_matmul_precision(precision):
        assert kernels(dtype="float32") == {kernel}
        assert kernels(dtype="bfloat16") == {"implicit_gemm"}


@pytest.mark.parametrize(("in_axes", "taken"), [((0, None, None), True), (0, False)])
def test_vmap_keeps_the_tensor_cores_while_the_weights_are_shared(in_axes, taken):
    shapes = LAYER.x_shape, LAYER.w_shape, LAYER.w_shape[:1]
    axes = np.broadcast_to(in_axes, 3)
    operands = [
        jax.ShapeDtypeStruct(shape if axis is None else (3, *shape), "bfloat16")
        for shape, axis in zip(shapes, axes, strict=True)
    ]
    f = jax.vmap(functools.partial(jgo.conv, implementation="pallas"), in_axes)
    assert (jgo.explain(f, *operands, device="H100")[0].kernel == "implicit_gemm") == taken


@pytest.mark.parametrize(
    ("layer", "ours"),
    [
        (LAYER, "yxw"),
        (square(32, 224, 3, 64, 7, stride=2), "yxw"),
        (square(32, 28, 64, 128, 3, stride=2), "x"),
        (square(32, 28, 64, 128, 1), ""),
        (square(1, 7, 512, 512, 3), ""),
        (square(64, 100_000, 1, 64, 512, stride=255, rank=1), ""),  # Its pixels would grow 8 times.
    ],
)
def test_auto_keeps_the_passes_that_the_kernels_lead_on(layer, ours):
    roles = {"conv": "y", "conv_transpose": "x", "conv_weight_gradient": "w"}
    assert {roles[s.operation] for s in explain(layer) if s.kernel != "reference"} == set(ours)


def test_auto_keeps_a_tf32_weight_gradient_for_which_lax_needs_rounded_copies():
    for batch, kernel in (32, "implicit_gemm"), (1, "reference"):
        steps = explain(square(batch, 14, 64, 64, 1), "float32")
        assert [step.kernel for step in steps if step.operation == "conv_weight_gradient"] == [
            kernel
        ]


@pytest.mark.parametrize("layer", [square(512, 56, 64, 256, 1), square(512, 28, 512, 512, 3)])
def test_a_long_tf32_sum_is_split(layer):
    shapes = layer.x_shape, (1, *layer.w_shape), layer.y_shape
    arrays = {k: jax.ShapeDtypeStruct(s, np.float32) for k, s in zip("xwy", shapes, strict=True)}
    problem = as_pass("w", layer, arrays, np.float32).dense_problem()
    splits = plan.plan(problem, team.ASSUMED_DEVICE).tiling.splits
    assert math.prod(layer.y_shape[:-1]) / splits <= LONGEST_TF32_SUM


@pytest.mark.quick("1", "6", "7", "8")
@pytest.mark.parametrize("seed", range(12))
def test_every_tiling_of_a_large_random_layer_can_launch(seed):
    rng, device = np.random.default_rng([seed, 4]), team.ASSUMED_DEVICE
    layer = dense_layer(rng)
    longest = {1: 5000, 2: 200, 3: 40}[len(layer.sizes)]
    sizes = tuple(size + int(rng.integers(3, longest)) for size in layer.sizes)
    layer = dataclasses.replace(layer, batch=int(rng.integers(1, 70)), sizes=sizes)
    shapes = layer.x_shape, (1, *layer.w_shape), layer.y_shape
    dtype = np.dtype(rng.choice(["float16", "float32"]))
    arrays = {k: jax.ShapeDtypeStruct(s, dtype) for k, s in zip("xwy", shapes, strict=True)}
    for role in ROLES:
        problem = as_pass(role, layer, arrays, dtype).dense_problem()
        tilings = plan.ranked(problem, device)
        assert plan.plan(problem, device).tiling == tilings[0]
        for tiling in tilings:
            tiling.policy.resolved(device)
            sums = tiling.columns // 2
            assert (sums + 32) * tiling.policy.team_size <= device.registers_per_sm
            assert max(tiling.box) <= team.LONGEST_BOX
            covered = np.multiply(tiling.tile_counts, tiling.team_tile)
            assert (covered >= tiling.schedule.sizes).all()
            assert math.prod(tiling.tile) <= 256
