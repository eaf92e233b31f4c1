"""`activation` in `conv` and `conv_transpose`, against the same function applied afterwards."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

import jaxgpuops as jgo
from tests.support.causal_cases import bent, bent_by_numpy
from tests.support.conv_checks import depthwise, operands_of
from tests.support.conv_oracle import Layer, random_layer
from tests.support.dense_cases import square
from tests.support.helpers import assert_same, random, run, whole_numbers
from tests.support.offline import compile_for_gpu
from tests.support.transformations import TRANSFORMS, check_transformed

ONE = np.ones((1, 1, 1), np.float32)


def through_a_layer(function, z, **how):
    """The function's values and slopes, by a layer that only copies."""
    f = functools.partial(jgo.conv, padding=[(0, 1)], activation=function, **how)
    y, transpose = jax.vjp(f, z[None, :, None], jnp.asarray(ONE, z.dtype))
    return y.ravel()[:-1], transpose(jnp.ones_like(y))[0].ravel()


def check_layer(layer, transposed, implementation, dtype="float32"):
    x, w, bias, y = operands_of(layer, whole_numbers, np.random.default_rng(0), dtype)
    f, options, forward, back = jgo.conv, layer.options, layer.forward, layer.data_gradient
    if transposed:
        options = {**options, "groups": layer.groups, "output_shape": layer.sizes}
        del options["boundary"]
        f, forward, back, bias, x, y = (
            jgo.conv_transpose,
            back,
            forward,
            x[(0,) * (x.ndim - 1)],
            y,
            x,
        )

    def passes(*operands, **how):
        result, transpose = jax.vjp(
            functools.partial(f, activation=bent, **options, **how), *operands[:3]
        )
        return result, *transpose(operands[3])

    values, slopes = bent_by_numpy(forward(x, w) + bias.astype(float))
    products = (slopes.astype(dtype) * y).astype(float)
    weights = layer.weight_gradient(*(x, products)[:: -1 if transposed else 1])
    expected = values, back(products, w), weights, products.reshape(-1, len(bias)).sum(0)
    tolerance = 2**-7 if dtype == "bfloat16" else 1e-6
    for result, exact in zip(
        run(passes, x, w, bias, y, implementation=implementation), expected, strict=True
    ):
        assert result.dtype == dtype
        np.testing.assert_allclose(
            result.astype(float), exact, 0, tolerance * np.abs(exact).max(), strict=True
        )


@pytest.mark.quick("reference-1", "interpret-3")
@pytest.mark.parametrize("seed", range(20))
def test_random_layers(seed, implementation):
    layer = random_layer(np.random.default_rng([seed, 5]))
    check_layer(layer, seed % 3 == 0 and layer.boundary == "constant", implementation)


@pytest.mark.gpu
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    "layer",
    [
        depthwise(8, 96, (56, 56), (3, 3)),
        depthwise(4, 64, (32, 32), (13, 13)),
        Layer(8, 64, 1, 1, (55, 55), (3, 3), (2, 2), (1, 1), ((1, 1),) * 2, (1, 1)),
        square(8, 56, 64, 64, 3),
        square(8, 28, 128, 256, 3),
        square(7, 31, 37, 53, 3),
        square(4, 33, 64, 128, 4, stride=2),
        square(3, 64, 3, 64, 7, stride=2),
    ],
    ids=["3x3", "13x13", "strided", "dense", "wide", "odd", "dense, strided", "first"],
)
def test_real_layers_in_bfloat16(layer, transposed):
    check_layer(layer, transposed, "pallas", "bfloat16")


FUNCTIONS = "silu gelu relu relu6 elu softplus leaky_relu sigmoid hard_swish mish tanh selu"


@pytest.mark.parametrize("name", FUNCTIONS.split())
def test_the_usual_functions_run_in_the_kernel(name):
    (step,) = jgo.explain(
        jgo.conv,
        np.ones((1, 9, 1)),
        np.ones((1, 3, 1)),
        activation=getattr(jax.nn, name),
        device="H100",
    )
    assert step.kernel != "reference" and "; it applies" in step.reason


@pytest.mark.quick("interpret-silu", "reference-gelu")
@pytest.mark.parametrize("name", FUNCTIONS.split())
def test_values_and_slopes_from_tiny_to_huge(name, implementation):
    function, sizes = getattr(jax.nn, name), [1e-30, 1e-3, 0.3, 1, 2.5, 9, 30, 80, 200, 1e9]
    z = np.float32([*sizes, *np.negative(sizes)])
    values, slopes = run(
        functools.partial(through_a_layer, function), z, implementation=implementation
    )
    with jax.enable_x64(True):
        expected = jax.vmap(jax.value_and_grad(function))(np.float64(z))
    np.testing.assert_allclose(values, expected[0], 1e-5, 1e-6)
    np.testing.assert_allclose(slopes, expected[1], 1e-5, 2e-6)


def test_the_logistic_function_keeps_its_tail_and_nan(kernel_implementation):
    z = np.float32([-np.inf, -80, -20, -5, 0, 20, np.inf, np.nan])
    values, _ = run(
        functools.partial(through_a_layer, jax.nn.sigmoid), z, implementation=kernel_implementation
    )
    np.testing.assert_allclose(values, scipy.special.expit(np.float64(z)), 1e-5)


@pytest.mark.parametrize(
    "function", [lambda z: z / 1000, lambda z: z / jnp.float32([1000])[(None,) * 2]]
)
def test_it_meets_the_sums_before_they_are_rounded(function, any_implementation):
    x, w = np.full((1, 3, 1), 300, np.float16), np.full((1, 2, 1), 300, np.float16)
    y = run(jgo.conv, x, w, activation=function, implementation=any_implementation)
    assert_same(y, np.full((1, 2, 1), 180, np.float16))


def test_an_infinite_cotangent_does_not_pass_a_slope_of_zero(implementation):
    def gradients(x, w, bias, **how):
        loss = lambda *xs: jnp.sqrt(jgo.conv(*xs, activation=jax.nn.relu, **how)).sum()  # noqa: E731
        return jax.grad(loss, (0, 1, 2))(x, w, bias)

    operands = np.float32([[[-4], [4], [0]]]), np.float32([[[1], [0]]]), np.float32([0])
    results = run(gradients, *operands, implementation=implementation)
    assert [x.ravel().tolist() for x in results] == [[0, 0.25, 0], [1, 0], [0.25]]


@jax.custom_jvp
def surrogate(z):
    return jnp.maximum(z, 0)


surrogate.defjvps(lambda tangent, *_: 3 * tangent)


@jax.custom_vjp
def clipped_gradient(z):
    return z


clipped_gradient.defvjp(lambda z: (z, None), lambda _, g: (jnp.clip(g, -0.25, 0.25),))


@pytest.mark.quick("reference")
def test_functions_with_equal_values_keep_their_own_derivatives(implementation):
    z = jnp.float32([-1, 2])
    rules = (lambda z: jnp.maximum(z, 0)), surrogate, clipped_gradient
    slopes = [through_a_layer(f, z, implementation=implementation)[1].tolist() for f in rules]
    assert slopes == [[0, 1], [3, 3], [0.25, 0.25]]


@pytest.mark.quick("reference")
def test_a_function_of_traced_values_has_their_gradients(implementation):
    def loss(x, scale, leaks, **how):
        def activation(z):
            return scale * jnp.where(z > 0, z, leaks[None, None] * z)

        return jgo.conv(x, np.ones((2, 1, 1), np.float32), activation=activation, **how).sum()

    x, scale, leaks = np.float32([[[1, -2], [-3, 4]]]), np.float32(2), np.float32([0.5, 0.25])
    gradients = run(jax.grad(loss, (0, 1, 2)), x, scale, leaks, implementation=implementation)
    assert [g.ravel().tolist() for g in gradients] == [[2, 0.5, 1, 2], [3], [-6, -4]]
    assert "XLA applies activation" in jgo.explain(loss, x, scale, leaks)[0].reason


def test_an_eager_call_sees_a_changed_closure():
    for scale in 2.0, 3.0:
        assert jgo.conv(ONE, ONE, activation=lambda z: scale * z).item() == scale  # noqa: B023
    held = np.ones(())
    for scale in 2, 3:
        held[...] = scale
        assert jgo.conv(ONE, ONE, activation=lambda z: z * held).item() == scale


def test_a_function_with_no_derivative_runs_forward():
    assert jgo.conv(ONE, ONE, activation=lambda z: jnp.nextafter(z, 9.0)).item() == 1 + 2**-23


@pytest.mark.quick("reference")
def test_integers_complex_numbers_and_tables(implementation):
    def applied(function, x):
        w = np.ones((1, 2, 1), x.dtype)
        return (
            run(jgo.conv, x[None, :, None], w, activation=function, implementation=implementation)
            .ravel()
            .tolist()
        )

    assert applied(lambda z: jnp.clip(z, 0, 127), np.int8([100, 100, -128])) == [127, 0]
    assert applied(lambda z: jnp.minimum(z, 7), np.uint32([2**31, 1, 1])) == [7, 2]
    assert applied(jnp.conj, np.complex64([1j, 1, 2])) == [1 - 1j, 3]
    assert applied(
        lambda z: jnp.interp(z, jnp.float32([0, 4]), jnp.float32([1, 9])), np.float32([1, 0, 3])
    ) == [3, 7]


@pytest.mark.quick(
    "reference-conv-second",
    "reference-conv-second in the data",
    "reference-conv_transpose-transposed twice",
    "interpret-conv-vmap of grad",
)
@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize("layer", [jgo.conv, jgo.conv_transpose])
def test_transformations(layer, name, implementation):
    rng = np.random.default_rng(0)
    operands = [random(rng, shape, "float32") / 2 for shape in [(2, 7, 2), (2, 3, 2), (2,)]]
    operands[0][0, :3] = operands[2][0] = 0  # Where the slope is zero, and its own is not.
    layer = functools.partial(layer, precision="highest")
    ours = functools.partial(layer, activation=jnp.cos)
    check_transformed(name, ours, lambda *xs: jnp.cos(layer(*xs)), operands, implementation)


@pytest.mark.parametrize("inputs", [1, 64], ids=["depthwise", "dense"])
def test_xla_touches_no_large_array_in_a_training_step(inputs):
    def passes(*operands):
        f = functools.partial(
            jgo.conv, padding="SAME", activation=jax.nn.silu, implementation="pallas"
        )
        y, transpose = jax.vjp(f, *operands[:3])
        return y, transpose(operands[3])

    shapes = (8, 56, 56, 64), (64, 3, 3, inputs), (64,), (8, 56, 56, 64)
    text = compile_for_gpu(passes, *((shape, "bfloat16") for shape in shapes)).as_text()
    fused = text[text.index("\n") : text.index("\nENTRY")]
    assert "8,56,56,64" not in fused and str(8 * 56 * 56 * 64) not in fused


def test_remat_stores_no_slopes_in_its_first_run():
    f = jax.checkpoint(
        functools.partial(jgo.conv, padding=1, activation=jnp.tanh, implementation="pallas")
    )
    x = np.ones((1, 999, 1), np.float32)
    traced = jax.jit(jax.value_and_grad(lambda w: f(x, w).sum())).trace(ONE)
    calls = [
        line
        for line in traced.lower(lowering_platforms=("cuda",)).as_text().splitlines()
        if "@mosaic_gpu" in line
    ]
    assert max(line.rpartition("->")[2].count("tensor<1001xf32>") for line in calls) == 1


@pytest.mark.parametrize(
    ("function", "kind", "message"),
    [
        ("relu", TypeError, "activation='relu' is not a function"),
        (jax.nn.softmax, TypeError, "activation=softmax can't be applied to each sum"),
        (lambda z: z - z.mean(), ValueError, "depends on several"),
        (lambda z: z / z.size, ValueError, "depends on several"),
        (jnp.flip, ValueError, "depends on several"),
        (jnp.cumsum, ValueError, "into shape"),
        (lambda z: (z, z), TypeError, "returns tuple"),
        (lambda z: z.astype(np.complex64), TypeError, "returns complex64"),
        (lambda z: z if z > 0 else 0, TypeError, "elementwise function"),
    ],
)
def test_bad_activations(function, kind, message):
    with pytest.raises(kind, match=message):
        jgo.conv(
            np.ones((1, 4, 1), np.float32), np.ones((1, 2, 1), np.float32), activation=function
        )
