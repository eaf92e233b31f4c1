"""What the primitive factory gives every operation."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxgpuops as jgo
from tests.helpers import launches, mesh_of, random
from tests.matrices import positive_definite

TAPS = np.float32([1, -2, 3])
DEPTHWISE = np.stack([TAPS, TAPS[::-1]])[..., None]
BLOCKED = jgo.BlockedLayout("A2a", (3,))
X = random(np.random.default_rng(0), (8, 2, 2), "float32")

# Each maps a batch of 2 x 2 matrices to another.
OPERATIONS = {
    "correlate": lambda x, **how: jgo.correlate(x, TAPS, "same", boundary="reflect", **how),
    "gaussian_filter": lambda x, **how: jgo.ndimage.gaussian_filter(
        x, 1, radius=1, axes=(-2, -1), **how
    ),
    "conv": lambda x, **how: jgo.conv(x, DEPTHWISE, TAPS[:2], padding="SAME", **how),
    "conv_transpose": lambda x, **how: jgo.conv_transpose(x, DEPTHWISE, padding=1, groups=2, **how),
    "eigh": lambda x, **how: jgo.eigh(x, **how).eigenvectors,
    "expmh": jgo.expmh,
    "mask_padding": lambda x, **how: jgo.mask_padding(x, 1, **how),
    "zero_pad": lambda x, **how: jax.vmap(lambda y: jgo.zero_pad(y, BLOCKED, **how))(x),
}


@pytest.fixture(params=OPERATIONS)
def operation(request):
    return OPERATIONS[request.param]


def gradient_of(f):
    return jax.grad(lambda x: jnp.sin(f(x)).sum())


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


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
    assert launches(lowered) == (2 if operation is jgo.expmh else 1, False)
    assert "stablehlo.while" not in lowered.as_text()


@pytest.mark.parametrize("transform", [lambda f: f, gradient_of], ids=["value", "gradient"])
def test_export_with_a_symbolic_batch_uses_the_reference(operation, transform):
    f = transform(operation)
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 2, 2"), np.float32)
    exported = jax.export.export(jax.jit(f), platforms=("cpu", "cuda"))(spec)
    assert "mosaic" not in exported.mlir_module().replace("mosaic.py", "")
    assert_close(exported.call(X), f(X))


def test_export_of_a_filters_gradient_with_a_symbolic_batch():
    f = jax.grad(lambda kernel, x: (jgo.convolve(x, kernel) ** 2).sum())
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 2, 2"), np.float32)
    assert_close(jax.export.export(jax.jit(f))(TAPS, spec).call(TAPS, X), f(TAPS, X))


def test_export_of_the_interpreter(operation, unchecked_interpreter):
    f = jax.jit(functools.partial(operation, implementation="interpret"))
    exported = jax.export.export(f, platforms=("cpu", "cuda"))(X[:5])
    assert_close(exported.call(X[:5]), operation(X[:5]))


@pytest.mark.parametrize("how", ["auto", "interpret"])
def test_shard_map(operation, how, unchecked_interpreter):
    mesh, spec = mesh_of(AxisType.Auto), PartitionSpec("batch")
    f = jax.shard_map(
        functools.partial(operation, implementation=how), mesh=mesh, in_specs=spec, out_specs=spec
    )
    assert_close(
        jax.jit(gradient_of(f))(jax.device_put(X, NamedSharding(mesh, spec))),
        gradient_of(operation)(X),
    )


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_batch_stays_sharded(operation, axis_type):
    expected, mesh = (operation(X), gradient_of(operation)(X)), mesh_of(axis_type)
    x = jax.device_put(X, NamedSharding(mesh, PartitionSpec("batch")))
    with jax.set_mesh(mesh):
        for f, values in zip((operation, gradient_of(operation)), expected, strict=True):
            compiled = jax.jit(f).lower(x).compile()
            assert "all-gather" not in compiled.as_text()
            assert compiled(x).sharding.is_equivalent_to(x.sharding, 3)
            assert_close(compiled(x), values)


# Each takes a batch, and three numbers that all its members share.
SHARING = {
    "convolve": jgo.convolve,
    "conv": lambda x, p: jgo.conv(x, p[None, :, None] * DEPTHWISE, p[:2], padding="CAUSAL"),
    "dense conv": lambda x, p: jgo.conv(x, jnp.tile(p[None, :, None], (3, 1, 2)), p, padding=1),
    "powmh": lambda x, p: jgo.powmh(
        x, p[0] / 2, floor=p[2] / 9, sizes=1 + (x[:, 0, 0] > 0).astype(int)
    ),
    "funmh": lambda x, p: jgo.funmh(x, lambda w, own: own * jnp.sin(w * p).sum(), x[:, 0, 0]),
    "generalised": lambda x, p: jgo.eigh(x, b=jnp.diag(p[::2]), sizes=2).eigenvectors,
}


@pytest.mark.parametrize("style", ["auto", "explicit", "shard_map"])
@pytest.mark.parametrize("name", SHARING)
def test_a_shared_operands_gradient_sums_over_devices(name, style):
    mesh, spec = (
        mesh_of(AxisType.Explicit if style == "explicit" else AxisType.Auto),
        PartitionSpec("batch"),
    )
    f = SHARING[name]
    if style == "shard_map":
        f = jax.shard_map(f, mesh=mesh, in_specs=(spec, PartitionSpec()), out_specs=spec)
    expected = jax.jit(gradient_of(functools.partial(SHARING[name], X)))(TAPS)
    with jax.set_mesh(mesh):
        x = jax.device_put(X, NamedSharding(mesh, spec))
        assert_close(
            jax.jit(lambda x, kernel: gradient_of(functools.partial(f, x))(kernel))(x, TAPS),
            expected,
        )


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


@pytest.mark.parametrize(
    "spec", [PartitionSpec("a"), PartitionSpec("a", "b"), PartitionSpec(None, "b")]
)
def test_a_triangles_gradient_on_an_explicit_mesh(spec):
    f = gradient_of(lambda a: jgo.eigh(a, "U", False).eigenvectors)
    expected = f(X)
    mesh = jax.make_mesh((2, 2), ("a", "b"), (AxisType.Explicit,) * 2, devices=jax.devices("cpu"))
    with jax.set_mesh(mesh):
        assert_close(jax.jit(f)(jax.device_put(X, spec)), expected)


def test_explain_knows_where_the_compiler_divides_the_work():
    mesh, spec = mesh_of(AxisType.Auto), PartitionSpec("batch")
    sharding = NamedSharding(mesh, spec)
    mapped = jax.shard_map(jgo.eigvalsh, mesh=mesh, in_specs=spec, out_specs=spec)
    for f, x, kernel in [
        (jgo.eigvalsh, jax.device_put(X, sharding), "reference"),
        (jax.jit(jgo.eigvalsh, in_shardings=sharding), X, "reference"),
        (mapped, jax.device_put(X, sharding), "lane_jacobi"),
    ]:
        assert jgo.explain(f, x, device="H100")[0].kernel == kernel


def test_plain_arguments_for_each_matrix_of_an_explicitly_sharded_batch():
    def f(a):
        return jgo.powmh(a, np.arange(8) / 4, floor=0.5, sizes=np.arange(8) % 3)

    expected = gradient_of(f)(X)
    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        assert_close(jax.jit(gradient_of(f))(jax.device_put(X, PartitionSpec("batch"))), expected)


@pytest.mark.parametrize("spec", [PartitionSpec("batch"), PartitionSpec()])
@pytest.mark.slow
def test_a_large_generalised_problem_on_an_explicit_mesh(spec):
    a, b = positive_definite(np.random.default_rng(0), (2, 4, 17, 17), "float32")

    def f(a, b):
        return jax.value_and_grad(lambda b: jgo.eigh(a, b=b, sizes=15)[1][:, 0, 0].sum())(b)

    expected = jax.jit(f)(a, b)
    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        result = jax.jit(f)(jax.device_put(a, PartitionSpec("batch")), jax.device_put(b, spec))
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-4), result, expected)


def test_vmap_over_arguments_alone():
    def f(p, size, b):
        root = jgo.funmh(X, lambda w: jnp.abs(w) ** p, sizes=size)
        return jgo.eigvalsh(root, b=b, sizes=size)

    arguments = np.float32([0.5, 2]), np.int32([2, 1]), np.float32([np.eye(2), np.diag([2, 3])])
    expected = [jax.jit(f)(*each) for each in zip(*arguments, strict=True)]
    assert_close(jax.jit(jax.vmap(f))(*arguments), expected)
