"""Which code runs, and what `explain` says of it."""

import functools

import jax
import numpy as np
import pytest

import jaxgpuops as jgo
from jaxgpuops._core.choice import Setting, choose
from pallas_kernels import compat, team
from tests.support.helpers import launches

H100 = team.named_device("H100")
OLD_GPU = team.Device("Tesla T4", (7, 5), 40)


def array(*shape, dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


@pytest.mark.parametrize(
    ("setting", "reason"),
    [
        (Setting("cpu", H100), "runs on cpu"),
        (Setting("rocm", None), "runs on rocm"),
        (Setting("cuda", None), "no NVIDIA GPU"),
        (Setting("cuda", OLD_GPU), "Tesla T4"),
        (Setting("cuda", H100, exporting=True), "export"),
        (Setting("cuda", H100, partitioned=True), "without Shardy"),
    ],
)
def test_where_auto_takes_the_reference(setting, reason):
    assert reason in choose("f", "auto", setting, [array(3)], lambda: None)


@pytest.mark.parametrize(
    ("capability", "oldest", "reason"),
    [
        ((7, 5), (8, 0), "(sm_75) is too old"),
        ((7, 5), (9, 0), "(sm_75) is too old"),
        ((8, 6), (9, 0), "(sm_86) need JAX 0.11"),
        ((8, 8), (9, 0), "(sm_88) has an architecture that this version of jaxgpuops doesn't know"),
        ((13, 0), (8, 0), "doesn't know"),
    ],
)
def test_a_gpu_with_no_kernels_gets_the_true_reason(capability, oldest, reason, monkeypatch):
    monkeypatch.setattr(compat, "OLDEST_CAPABILITY", oldest)
    setting = Setting("cuda", team.Device("GPU", capability, 40))
    assert reason in choose("f", "auto", setting, [array(3)], lambda: None)


@pytest.mark.parametrize(
    ("name", "architecture", "kib", "threads"),
    [
        ("AGX Orin", "sm_87", 164, 1536),
        ("B300", "sm_103", 228, 2048),
        ("agx thor", "sm_110", 228, 1536),
        ("GB10", "sm_121", 100, 1536),
    ],
)
def test_limits_are_nvidias(name, architecture, kib, threads):
    gpu = team.named_device(name)
    limits = gpu.architecture, gpu.shared_bytes_per_sm // team.KIB, gpu.threads_per_sm
    assert limits == (architecture, kib, threads)


def test_where_a_kernel_runs():
    assert choose("f", "auto", Setting("cuda", H100), [array(3)], lambda: None) == team.Target(H100)
    assert choose(
        "f", "pallas", Setting("cuda", None), [array(3)], lambda: None
    ).device.capability == (
        9,
        0,
    )
    assert choose("f", "interpret", Setting("cuda", OLD_GPU), [array(3)], lambda: None).interpret


def test_pallas_never_falls_back():
    with pytest.raises(ValueError, match="needs an NVIDIA GPU"):
        jgo.eigh(jax.device_put(np.eye(2), jax.devices("cpu")[0]), implementation="pallas")
    with pytest.raises(ValueError, match="Tesla T4"):
        choose("f", "pallas", Setting("cuda", OLD_GPU), [array(3)], lambda: None)


@pytest.mark.parametrize("implementation", ["pallas", "interpret"])
@pytest.mark.parametrize("f", [jgo.eigh, jgo.logmh])
def test_a_problem_with_no_kernel_is_refused_while_tracing(f, implementation):
    with pytest.raises(ValueError, match="1025 x 1025"):
        jax.eval_shape(functools.partial(f, implementation=implementation), array(1025, 1025))


@pytest.mark.parametrize("platform", ["cpu", "rocm", "tpu"])
def test_auto_lowers_to_the_reference_elsewhere(platform):
    lowered = jax.jit(jgo.correlate).trace(array(9), array(3)).lower(lowering_platforms=(platform,))
    assert launches(lowered) == (0, False)


@pytest.mark.parametrize(
    ("weights", "dtype", "kernel"),
    [
        ((64, 3, 3, 1), np.float32, "rolling"),
        ((64, 31, 31, 1), np.float16, "global"),
        ((64, 3, 3, 32), np.float16, "reference"),
        ((128, 3, 3, 16), np.float16, "global"),
        ((64, 3, 3, 64), np.float32, "implicit_gemm"),
        ((64, 1, 1, 64), np.float32, "reference"),
        ((64, 3, 3, 64), np.int8, "global"),
    ],
)
def test_auto_leaves_to_lax_the_layers_that_it_is_as_fast_on(weights, dtype, kernel):
    operands = array(64, 56, 56, 64, dtype=dtype), array(*weights, dtype=dtype)
    assert jgo.explain(jgo.conv, *operands, device="H100")[0].kernel == kernel


@pytest.mark.parametrize(
    ("shape", "taps", "dtype", "boundary", "kernel"),
    [
        ((32, 32), (3, 3), "float32", "constant", "reference"),
        ((32, 32), (9, 9), "float32", "constant", "tiled"),
        ((256, 256), (3, 3), "float32", "constant", "reference"),
        ((256, 256), (3, 3), "float32", "reflect", "tiled"),
        ((4096, 4096), (3, 3), "bfloat16", "constant", "tiled"),
        ((4096, 4096), (7,), "bfloat16", "constant", "reference"),
        ((4095, 4095), (7,), "bfloat16", "constant", "tiled"),
        ((4096, 4096), (7,), "float32", "constant", "tiled"),
        ((2**21, 8), (7,), "float32", "constant", "reference"),
    ],
)
def test_auto_leaves_small_and_light_filters_to_the_reference(shape, taps, dtype, boundary, kernel):
    operands = array(*shape, dtype=dtype), array(*taps, dtype=dtype)
    (step,) = jgo.explain(jgo.correlate, *operands, "same", boundary=boundary, device="H100")
    assert step.kernel == kernel


@pytest.mark.parametrize(
    ("shape", "weights", "is_ours"),
    [
        ((1, 8, 8, 64), (64, 3, 3, 1), False),
        ((1, 8, 8, 64), (64, 7, 7, 1), True),
        ((64, 128, 128, 3), (3, 3, 3, 1), False),
        ((4, 28, 28, 16), (16, 3, 3, 16), False),
        ((128, 28, 28, 16), (16, 3, 3, 16), True),
    ],
)
def test_auto_leaves_small_and_narrow_layers_to_lax(shape, weights, is_ours):
    (step,) = jgo.explain(jgo.conv, array(*shape), array(*weights), device="H100")
    assert (step.kernel != "reference") == is_ours


@pytest.mark.parametrize(
    ("shape", "donated", "scaled", "kernels"),
    [
        ((2**14, 512), True, False, 1),
        ((2**14, 512), False, True, 1),
        ((2**14, 512), False, False, 0),
        ((2**4, 512), True, False, 0),
        ((2**20, 8), True, False, 0),
    ],
)
def test_auto_masks_with_the_kernel_only_where_it_gains(
    shape, donated, scaled, kernels, monkeypatch
):
    def mask(lengths, x):
        return jgo.mask_padding(2 * x if scaled else x, lengths)

    monkeypatch.setattr(team, "present_device", lambda: H100)
    jitted = jax.jit(mask, donate_argnums=(1,) * donated)
    traced = jitted.trace(array(shape[0], dtype=np.int32), array(*shape))
    assert launches(traced.lower(lowering_platforms=("cuda",)))[0] == kernels


def test_a_kernel_that_works_in_place_exports_for_several_platforms():
    exported = jax.export.export(jax.jit(jgo.mask_padding), platforms=("cuda", "cpu"))
    mask = exported(array(2, 3), array(2, dtype=np.int32)).call
    assert mask(np.ones((2, 3), np.float32), np.int32([1, 2])).sum() == 3


def test_explain_finds_each_operation_under_transformations():
    def f(x, kernel, lengths):
        y = jax.jit(jgo.convolve, static_argnums=2)(jgo.mask_padding(x, lengths), kernel, "same")
        return jax.lax.map(jgo.eigvalsh, y)

    steps = jgo.explain(
        f, array(10**5, 8, 8), array(15), array(10**5, dtype=np.int32), device="H100"
    )
    assert [(s.operation, s.kernel) for s in steps] == [
        ("mask_padding", "ragged"),
        ("correlate", "tiled"),
        ("eigh", "lane_jacobi"),
    ]
    header, _, *rows = str(steps).splitlines()
    assert header.split() == ["operation", "operands", "kernel", "plan", "reason"]
    assert len(rows) == 3 and "threads" in rows[1] and "float32[100000,8,8]" in rows[1]


@pytest.mark.parametrize(
    ("taps", "device", "kernel"),
    [
        ((7, 7), "H100", "tiled"),
        ((120, 120), "H100", "tiled"),
        ((120, 120), "B200", "tiled"),
        ((300, 300), "H100", "global"),
    ],
)
def test_the_footprint_chooses_the_filter_kernel(taps, device, kernel):
    (step,) = jgo.explain(jgo.correlate, array(1000, 1000), array(*taps), "valid", device=device)
    assert step.kernel == kernel and "shared memory" in step.reason


@pytest.mark.parametrize(
    ("f", "batch", "n", "dtype", "kernel", "reason"),
    [
        (jgo.eigh, 1000, 1, "complex64", "lane_jacobi", "registers"),
        (jgo.eigh, 1000, 33, "float32", "householder_ql", "fits in shared memory"),
        (jgo.eigvalsh, 1000, 20, "float32", "householder_ql", "fits in shared memory"),
        (jgo.eigh, 1, 64, "float64", "householder_divide", "fits in shared memory"),
        (jgo.eigvalsh, 1, 512, "float32", "cluster_bisection", "cluster"),
        (jgo.eigh, 1000, 512, "float32", "cluster_divide", "cluster"),
        (jgo.eigh, 4, 1024, "complex128", "cluster_divide", "too large"),
        (jgo.eigh, 1, 1024, "complex128", "reference", "cuSOLVER is faster"),
    ],
)
def test_the_size_chooses_the_eigensolver(f, batch, n, dtype, kernel, reason, x64):
    a = array(batch, n, n, dtype=dtype)
    (step,) = jgo.explain(f, a, device="H100")
    assert step.kernel == kernel and reason in step.reason
    assert jgo.explain(f, a, implementation="pallas", device="H100")[0].kernel != "reference"


def test_a_notebook_shows_repeated_steps_once():
    steps = jgo.explain(
        lambda a: [jgo.eigh(a + i) for i in range(3)], array(9, 2, 2), device="H100"
    )
    _, _, row = steps._repr_markdown_().splitlines()
    assert len(steps) == 3 and row.startswith("| 3 | eigh | float32[9,2,2] | lane_jacobi |")


def test_explain_says_why_it_takes_the_reference():
    (step,) = jgo.explain(jgo.eigh, array(1025, 1025), device="H100")
    assert step.kernel == "reference" and "1025 x 1025" in step.reason
    assert "No jaxgpuops" in str(jgo.explain(jax.numpy.sin, 1.0))
