"""What the primitive factory gives every operation."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgpuops as jgo
from tests.support.helpers import launches
from tests.support.operations import OPERATIONS, TAPS, X, assert_close, gradient_of


@pytest.fixture(params=OPERATIONS)
def operation(request):
    return OPERATIONS[request.param]


@pytest.mark.quick(
    "conv-interpret", "conv_transpose-reference", "mask_padding-reference", "zero_pad-reference"
)
def test_scan_and_remat_under_grad(operation, implementation):
    f = functools.partial(operation, implementation=implementation)

    def scanned(x):
        return jax.lax.scan(lambda x, _: (jax.checkpoint(f)(x) / 2 + x, None), x, length=2)[0]

    def unrolled(x):
        for _ in range(2):
            x = operation(x, implementation="reference") / 2 + x
        return x

    assert_close(jax.jit(gradient_of(scanned))(X), gradient_of(unrolled)(X))


def test_eager_with_jit_disabled(operation, implementation):
    with jax.disable_jit():
        result = operation(X, implementation=implementation)
    assert_close(result, operation(X, implementation="reference"))


def test_nested_vmap_is_one_launch(operation):
    f = jax.vmap(jax.vmap(functools.partial(operation, implementation="pallas"), 1))
    lowered = (
        jax.jit(f).trace(np.ones((3, 8, 5, 2, 2), np.float32)).lower(lowering_platforms=("cuda",))
    )
    assert launches(lowered) == (1, False)
    assert "stablehlo.while" not in lowered.as_text()


@pytest.mark.quick(
    "correlate-gradient",
    "conv-gradient",
    "expmh-value",
    "eigh-gradient",
    "fused_vmap-gradient",
    "gaussian_filter-value",
)
@pytest.mark.parametrize("transform", [lambda f: f, gradient_of], ids=["value", "gradient"])
def test_export_with_a_symbolic_batch_uses_the_reference(operation, transform):
    f = transform(operation)
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 2, 2"), np.float32)
    exported = jax.export.export(jax.jit(f), platforms=("cpu", "cuda"))(spec)
    assert "mosaic" not in exported.mlir_module().replace("mosaic.py", "")
    assert_close(jax.export.deserialize(exported.serialize()).call(X), f(X))


def test_export_of_a_filters_gradient_with_a_symbolic_batch():
    f = jax.grad(lambda kernel, x: (jgo.convolve(x, kernel) ** 2).sum())
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 2, 2"), np.float32)
    assert_close(jax.export.export(jax.jit(f))(TAPS, spec).call(TAPS, X), f(TAPS, X))


@pytest.mark.quick("correlate", "eigh", "fused_vmap")
def test_export_of_the_interpreter(operation, unchecked_interpreter):
    f = jax.jit(functools.partial(operation, implementation="interpret"))
    exported = jax.export.export(f, platforms=("cpu", "cuda"))(X[:5])
    assert_close(exported.call(X[:5]), operation(X[:5]))


def test_debug_nans_reports_a_nan_that_an_operation_makes():
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        jgo.correlate(np.float32([np.inf, 1]), np.float32([0, 1]))


def test_x64_turned_on_inside_jit(operation, any_implementation):
    @jax.jit
    def f(x):
        with jax.enable_x64(True):
            y = operation(x.astype(np.float64), implementation=any_implementation)
            return jax.lax.bitcast_convert_type(y, np.uint32)

    result = np.asarray(f(X)).view(np.float64)[..., 0]
    with jax.enable_x64(True):
        np.testing.assert_allclose(result, operation(X.astype(np.float64)), atol=1e-13, rtol=0)


def test_vmap_over_arguments_alone():
    def f(p, size, b):
        root = jgo.funmh(X, lambda w: jnp.abs(w) ** p, sizes=size)
        return jgo.eigvalsh(root, b=b, sizes=size)

    arguments = np.float32([0.5, 2]), np.int32([2, 1]), np.float32([np.eye(2), np.diag([2, 3])])
    expected = [jax.jit(f)(*each) for each in zip(*arguments, strict=True)]
    assert_close(jax.jit(jax.vmap(f))(*arguments), expected)
