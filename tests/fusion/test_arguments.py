"""`fused_vmap` takes and returns whatever `jax.vmap` does."""

import collections
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgpuops as jgo
from tests.support.fused import check, check_map, normal
from tests.support.helpers import assert_same, random

Particle = collections.namedtuple("Particle", "place speed")


def stress(a, v):
    return jnp.tanh(a @ v), a * a.sum()


@pytest.mark.exhaustive
@pytest.mark.parametrize("length", [1, 2, 31, 32, 33, 127, 128, 129, 300])
def test_any_batch_length(kernel_implementation, length):
    check_map(stress, *normal((length, 3, 3), (length, 3)), implementation=kernel_implementation)


@pytest.mark.quick("interpret-last", "interpret-mixed")
@pytest.mark.parametrize(
    ("in_axes", "out_axes"),
    [
        pytest.param(-1, -1, id="last"),
        pytest.param((2, 1), (1, 2), id="last by number"),
        pytest.param([1, -1], (0, -2), id="mixed"),
        pytest.param((-3, None), (-1, 1), id="shared vector"),
        pytest.param((None, 1), (1, None), id="shared matrix"),
    ],
)
def test_any_axes(implementation, in_axes, out_axes):
    def shape(sample, axis):
        return sample if axis is None else np.insert(sample, axis % (len(sample) + 1), 35)

    axes = [in_axes] * 2 if isinstance(in_axes, int) else in_axes
    operands = normal(*map(shape, [(2, 3), (3,)], axes))
    check_map(stress, *operands, in_axes=in_axes, out_axes=out_axes, implementation=implementation)


def test_pytrees_prefixes_and_keywords(implementation):
    def step(particle, world, *, dt):
        speed = particle.speed + dt * world["force"][0] / world["mass"]
        return {"new": Particle(particle.place + dt * speed, speed), "old": [None, particle.place]}

    def program(vmap, place, speed, force, mass, dt):
        in_axes = Particle(0, 1), {"force": None, "mass": 0}
        world = {"force": [force, None], "mass": mass}
        return vmap(step, in_axes, {"new": 1, "old": 0})(Particle(place, speed), world, dt=dt)

    check(program, *normal((5, 3), (3, 5), (3,), (5,), (5,)), implementation=implementation)


def test_closures_over_arrays_and_outer_tracers(implementation):
    small, large = normal((3,), (40, 3), seed=1)
    on_device, order = jnp.asarray(small + 1), np.int32([2, 0, 1])

    def program(vmap, x, w):
        scale = jnp.sin(w)
        return vmap(lambda v: (v * small + on_device)[order] * scale + (large @ v)[:3])(x)

    check(program, *normal((5, 3), (3,)), implementation=implementation)


def test_unmapped_arguments_reach_the_function_as_they_are(implementation):
    def f(x, count, name, function, factor, shape, flags):
        assert type(count) is int and type(factor) is float and type(flags) is np.ndarray
        for _ in range(count):
            x = function(x) * factor if name == "scaled" else x
        return x.reshape(shape)[flags]

    def program(vmap, x):
        static = 2, "scaled", jnp.sin, 1.5, (3, 2), np.array([True, False, True])
        return vmap(f, (0, *[None] * 6))(x, *static)

    check(program, *normal((5, 6)), implementation=implementation)


def test_weak_types_stay_weak(implementation):
    def f(x, weak, shared):
        return x * weak, weak + 1, jnp.where(x > 0, 1.0, 2), weak * shared, shared + 1

    def program(vmap, x):
        return vmap(f, (0, 0, None))(x, jnp.full(5, 0.5), jnp.asarray(2.0))

    check(program, *normal((5,), dtype="float16"), implementation=implementation)


def test_unused_arguments_and_constant_or_repeated_results(implementation):
    def f(x, unused, shared, unused_shared):
        y = x * 2
        return y, y, x, shared, 3.0, jnp.arange(2, dtype=np.int8), shared * 2, np.float32(1), ()

    operands = normal((5, 2), (5, 4), (3,), (7,))
    how = {"in_axes": (0, 0, None, None), "out_axes": (0, 1, 0, 1, 0, -1, None, None, 0)}
    check_map(f, *operands, **how, implementation=implementation)


@pytest.mark.parametrize("result", [None, (), 1.5], ids=str)
def test_a_function_that_reads_no_sample_launches_nothing(kernel_implementation, result):
    check_map(lambda x: result, *normal((5, 2)), implementation=kernel_implementation, kernels=0)


@pytest.mark.parametrize("shape", [(0, 3), (5, 0)], ids=["batch", "sample"])
def test_empty_arrays(kernel_implementation, shape):
    def program(vmap, x, w):
        f = vmap(lambda x, w: (x * w, (x * w).sum() + 1), (0, None))
        return f(x, w), jax.grad(lambda x, w: f(x, w)[1].sum(), (0, 1))(x, w)

    check(program, *normal(shape, shape[1:]), implementation=kernel_implementation, kernels=0)


def test_an_empty_operand_or_result_beside_others(kernel_implementation):
    def f(x, empty):
        return jnp.concatenate([x, empty]) + empty.sum(), x[:0]

    check_map(f, *normal((5, 3), (5, 0)), implementation=kernel_implementation, kernels=0)


NARROW = ["bool", "int8", "uint16", "int32", "float16", "bfloat16", "float32", "complex64"]
WIDE = ["int64", "uint64", "float64", "complex128"]


@pytest.mark.quick("interpret-narrow-3-0")
@pytest.mark.parametrize("axis", [0, -1])
@pytest.mark.parametrize("size", [1, 2, 3, 4, 6, 16, 24])
@pytest.mark.parametrize("dtypes", [NARROW, WIDE], ids=["narrow", "wide"])
def test_every_type_in_one_call_is_exact(kernel_implementation, dtypes, size, axis, x64):
    rng, shape = np.random.default_rng(0), (37, size) if axis == 0 else (size, 37)
    arrays = [random(rng, shape, dtype) for dtype in dtypes]
    how = {"in_axes": axis, "out_axes": axis, "implementation": kernel_implementation}
    results = check_map(lambda *xs: [jnp.roll(x, 1) for x in xs], *arrays, **how)
    for result, x in zip(results, arrays, strict=True):
        assert_same(result, np.roll(x, 1, axis + 1))


@pytest.mark.exhaustive
@pytest.mark.parametrize("is_on", [False, True])
def test_default_types_follow_x64(implementation, is_on):
    def f(x):
        return x * 0.1, x.argmax(), jnp.zeros(2) + (x > 0).sum().astype(float), x.astype(int)

    with jax.enable_x64(is_on):
        check_map(f, *normal((5, 3), dtype=jnp.result_type(float)), implementation=implementation)


def test_one_samples_nan_reaches_no_other(kernel_implementation):
    a, v = normal((40, 3, 3), (40, 3))
    a[7, 0, 0], v[39, 1] = np.nan, np.nan
    first, second = check_map(stress, a, v, implementation=kernel_implementation)
    assert np.isnan(first).any(1).nonzero()[0].tolist() == [7, 39]
    assert np.isnan(second).any((1, 2)).nonzero()[0].tolist() == [7]


@pytest.mark.parametrize("how", ["auto", "reference"])
def test_products_are_at_full_precision_with_no_kernel(how):
    def loss(x):
        return jgo.fused_vmap(lambda a: jnp.sin(a @ a), implementation=how)(x).sum()

    for n in 2, 64:
        with jax.default_matmul_precision("bfloat16"):
            text = jax.jit(jax.value_and_grad(loss)).lower(*normal((5, n, n))).as_text()
        products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
        assert products and all("[HIGHEST, HIGHEST]" in line for line in products)


@pytest.mark.exhaustive
def test_products_are_at_full_precision_in_the_kernel(kernel_implementation):
    with jax.default_matmul_precision("bfloat16"):
        check_map(jnp.matmul, *normal((5, 2, 3), (5, 3, 2)), implementation=kernel_implementation)


@pytest.mark.exhaustive
def test_callables_that_are_not_functions(kernel_implementation):
    class Scale:
        def __call__(self, x):
            return 2 * x

    def program(vmap, x):
        callables = Scale(), functools.partial(jnp.multiply, 3), jax.jit(jnp.cumsum), jnp.add.reduce
        return [vmap(f)(x) for f in callables]

    check(program, *normal((5, 3)), implementation=kernel_implementation, kernels=4)


def test_it_keeps_the_functions_name():
    assert jgo.fused_vmap(stress).__name__ == "stress"


X = np.ones((5, 3), np.float32)
BAD_INPUT = {
    "an array for f": (lambda: jgo.fused_vmap(X), TypeError, "f must be a function"),
    "implementation": (lambda: jgo.fused_vmap(abs, implementation="gpu"), ValueError, "'pallas'"),
    "in_axes type": (lambda: jgo.fused_vmap(abs, "0"), TypeError, "in_axes must be"),
    "out_axes type": (lambda: jgo.fused_vmap(abs, 0, 1.0), TypeError, "out_axes must be"),
    "in_axes count": (lambda: jgo.fused_vmap(abs, (0, 0))(X), ValueError, "in_axes must be"),
    "in_axes tree": (lambda: jgo.fused_vmap(abs, ({"a": 0},))(X), ValueError, "in_axes"),
    "in_axes range": (lambda: jgo.fused_vmap(abs, 2)(X), ValueError, "rank should be at least 3"),
    "out_axes tree": (lambda: jgo.fused_vmap(abs, 0, (0, 0))(X), ValueError, "out_axes"),
    "out_axes range": (lambda: jgo.fused_vmap(abs, 0, 2)(X), ValueError, "out of bounds"),
    "out_axes None": (lambda: jgo.fused_vmap(abs, 0, None)(X), ValueError, "out_axes"),
    "nothing mapped": (lambda: jgo.fused_vmap(abs, None)(X), ValueError, "at least one non-None"),
    "no arguments": (lambda: jgo.fused_vmap(abs)(), ValueError, "at least one"),
    "a mapped scalar": (lambda: jgo.fused_vmap(abs)(1.0), ValueError, "rank should be at least 1"),
    "two lengths": (
        lambda: jgo.fused_vmap(stress)(X, X[:4]),
        ValueError,
        r"(?s)inconsistent sizes.*argument a .*argument v ",
    ),
    "a string result": (lambda: jgo.fused_vmap(lambda x: "x")(X), TypeError, "valid J[aA][xX]"),
    "f's own error": (lambda: jgo.fused_vmap(lambda x: x @ X)(X), TypeError, "contracting"),
    "a branch on a sample": (
        lambda: jgo.fused_vmap(lambda x: x if x[0] > 0 else -x)(X),
        jax.errors.TracerBoolConversionError,
        "boolean conversion",
    ),
}


@pytest.mark.parametrize("name", BAD_INPUT)
def test_bad_input(name):
    call, kind, message = BAD_INPUT[name]
    with pytest.raises(kind, match=message):
        call()
