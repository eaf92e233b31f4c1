"""A repeated eager call is one dispatch, and gives what the plain function gives."""

import functools
import inspect
import types
import typing

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxgpuops as jgo
from jaxgpuops import linalg, ndimage, signal, team
from jaxgpuops._core.eager.cache import Cache
from jaxgpuops._core.eager.fingerprint import Unknowable, fingerprint
from tests.support.helpers import assert_same, compilations, mesh_of, work_of
from tests.support.operations import assert_close
from tests.support.public_calls import CALLS, IMAGE, MATRICES, POLICY, ROW, W, X, square

pytestmark = pytest.mark.usefixtures("unchecked_interpreter")  # Its callback slows jit's dispatch.

BYTES = np.arange(30, dtype=np.uint8).reshape(5, 6) * 7
SCALE = 1.0


def assert_as_plain(function, *args, **kwargs):
    expected = function.__wrapped__(*args, **kwargs)
    for _ in range(2):
        actual = function(*args, **kwargs)
        assert jax.tree.map(jax.typeof, actual) == jax.tree.map(jax.typeof, expected)
        jax.tree.map(assert_same, actual, expected)


def test_the_counts_see_a_first_call():
    counts = work_of(lambda: jgo.correlate(np.ones(17), ROW))
    assert counts["backend_compile_and_load"] == counts["check_implementation"] == 1
    assert counts["bind"]
    assert counts["cache_miss"]


def test_every_operation_has_a_call():
    modules = {"": jgo, "signal.": signal, "ndimage.": ndimage, "linalg.": linalg}
    names = {
        f"{prefix}{name}"
        for prefix, module in modules.items()
        for name in module.__all__
        if inspect.isfunction(getattr(module, name))
    }
    names |= {"conv, activated"}
    names -= {"accelerate", "explain", "linalg.eigh", "linalg.eigvalsh"}
    names -= {"ndimage.generate_binary_structure"}
    assert names | {"team.parallel_for", "team.parallel_reduce"} == set(CALLS)


@pytest.mark.quick(
    "conv_general_dilated-auto", "mask_padding-auto", "to_blocked-auto", "from_blocked-auto"
)
@pytest.mark.parametrize("how", ["auto", pytest.param("pallas", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", CALLS)
def test_a_repeat_checks_traces_and_compiles_nothing(name, how):
    call, operands = CALLS[name]
    call = functools.partial(call, *map(jnp.asarray, operands), implementation=how)
    call()
    assert not work_of(call)


NEW_VALUES = {
    "p": lambda i: jgo.powmh(MATRICES, 0.5 + i, floor=0.1 * i),
    "sizes": lambda i: jgo.eigvalsh(MATRICES, sizes=np.array([i, 2**40])),
    "lengths": lambda i: jgo.mask_padding(IMAGE, [i, 1, 2, 3, 4], fill_value=i),
    "two lengths": lambda i: jgo.mask_padding(IMAGE, (i, i + 1), (0, 1)),
    "sigma": lambda i: ndimage.gaussian_laplace(IMAGE, 0.5 + i, radius=2),
    "weights": lambda i: ndimage.correlate1d(BYTES, [1, 2, i]),
    "closure": lambda i: jgo.funmh(MATRICES, lambda w: jnp.sin(w * (i + 0.5))),
}


@pytest.mark.parametrize("name", NEW_VALUES)
def test_a_new_value_compiles_nothing(name):
    first = NEW_VALUES[name](1)
    assert not compilations(lambda: NEW_VALUES[name](2))
    with jax.disable_jit():
        expected = NEW_VALUES[name](2)
    assert_close(NEW_VALUES[name](2), expected)
    assert not np.array_equal(first, expected)


def test_equal_options_are_told_apart():
    for fill in 0.0, -0.0, 0, True, np.float32(-0.0), np.nan, jnp.float32(3), jnp.float32(4):
        masked = jgo.mask_padding(IMAGE, 2, fill_value=fill)
        assert np.asarray(masked)[0, -1].tobytes() == np.float32(fill).tobytes()
    jgo.conv(X, W, stride=1, padding=[(1, 1)])
    for stride, pad in (True, 1), (1.0, 1), (1, True), (1, 1.0):
        with pytest.raises(TypeError, match="must be"):
            jgo.conv(X, W, stride=stride, padding=[(1, pad)])


def test_arguments_may_change_between_calls():
    axes, weights, lengths, taps = [0], np.array([1, 2, 1]), np.array([1, 2, 3, 4, 5]), [1.0, 2.0]
    for i in range(2):
        axes[0] = weights[0] = lengths[0] = taps[0] = i
        assert_as_plain(jgo.correlate, IMAGE, taps, axes=axes)
        assert_as_plain(ndimage.correlate1d, BYTES, weights)
        assert_as_plain(jgo.mask_padding, IMAGE, lengths)


def test_weights_may_change_before_the_result_is_read():
    memory = np.zeros(32, np.float32)
    weights = memory[-memory.ctypes.data % 64 // 4 :][:5]  # Aligned, so a CPU could share it.
    image, results = jnp.ones((1024, 1024)), []
    for i in range(8):
        weights[:] = i
        results.append(ndimage.correlate1d(image, weights))
    assert [result[0, 0] for result in results] == list(range(0, 40, 5))


def test_a_committed_array_in_a_closure_sets_the_device():
    scale = jax.device_put(np.float32(3), jax.devices("cpu")[1])
    with jax.default_device(jax.devices("cpu")[0]):
        assert jgo.funmh(MATRICES, lambda w: w * scale).devices() == scale.devices()


def test_long_weights_are_not_kept_on_the_device():
    ndimage.gaussian_filter1d(IMAGE, 9, radius=20_000).block_until_ready()
    assert all(x.size != 40_001 for x in jax.live_arrays())


def test_each_kind_of_array():
    assert_as_plain(jgo.correlate, IMAGE.astype(">f4"), [1, 2])
    assert_as_plain(jgo.correlate, kernel=2.0, x=np.float64(3))
    assert_as_plain(jgo.mask_padding, IMAGE, np.array([2**32, -(2**32) + 1, 2, 3, 4]))
    assert_as_plain(jgo.mask_padding, IMAGE[:2], [2**40, np.uint64(2**63)])
    assert_as_plain(jgo.mask_padding, IMAGE, (), ())
    assert_as_plain(ndimage.correlate1d, BYTES.astype("int32") << 20, jnp.float32([1, 1001, 3]))
    weak = jnp.full((1, 1, 3), 2.0)
    assert_as_plain(jgo.conv_general_dilated, weak, weak, [1], "VALID")


@pytest.mark.parametrize(
    ("args", "kwargs"),
    [
        ((IMAGE, jnp.int32([1, 2]), (0,)), {}),
        ((IMAGE, 2**70), {}),
        ((IMAGE, [[1], 2]), {}),
        ((IMAGE, 1, 1, 0), {}),
        ((IMAGE, 1), {"x": IMAGE}),
        ((IMAGE, 1), {"fill": 0}),
        ((IMAGE, 1), {"fill_value": {1}}),
        ((BYTES, 1), {"fill_value": jnp.float32(0.5)}),
        ((None, 1), {}),
    ],
)
def test_errors_are_the_plain_function_s(args, kwargs):
    with pytest.raises((TypeError, ValueError)) as plain:
        jgo.mask_padding.__wrapped__(*args, **kwargs)
    for _ in range(2):
        with pytest.raises(plain.type) as cached:
            jgo.mask_padding(*args, **kwargs)
        assert str(cached.value) == str(plain.value)


def test_settings_are_part_of_the_key():
    for x64 in False, True, False:
        with jax.enable_x64(x64):
            assert_as_plain(jgo.correlate, np.ones(3), [0.1])


def test_a_function_never_goes_stale(monkeypatch):
    box, table, array = types.SimpleNamespace(), {}, np.zeros((), np.float32)
    module = types.ModuleType("settings")

    def helper(w):
        return w * scale

    class Model(typing.NamedTuple):
        def apply(self, w):
            return w * scale

    model, jitted = Model(), jax.jit(helper)
    functions = [
        lambda w: model.apply(w),
        jitted,
        lambda w: w * SCALE,
        lambda w: helper(w),
        lambda w: sum(w * scale for _ in range(1)),
        lambda w: w * box.scale,
        lambda w: w * table["scale"],
        lambda w: w * array,
        lambda w: w * module.scale,
        functools.partial(lambda table, w: w * table["scale"], table),
        jax.named_call(helper),
    ]
    for scale in 2.0, 3.0:
        box.scale = table["scale"] = array[()] = module.scale = scale
        monkeypatch.setitem(globals(), "SCALE", scale)
        jitted.clear_cache()
        for f in functions:
            assert_close(jgo.funmh(MATRICES, f), scale * MATRICES)
        total = team.parallel_reduce(lambda m, x: helper(square(m, x)), POLICY, IMAGE)
        assert_close(total, scale * np.square(IMAGE).sum())


def test_a_function_with_effects_has_no_fingerprint():
    count, seen, numbers = 0, [], iter(range(9))

    def counting(w):
        nonlocal count
        count += 1

    for f in [
        counting,
        lambda w: seen.append(w),
        lambda w: w * next(numbers),
        lambda w: w * np.random.rand(),
        lambda w: print(w),
    ]:
        with pytest.raises(Unknowable):
            fingerprint(f)


def test_each_call_has_its_own_callbacks():
    for seen in [], []:

        def f(w, seen=seen):
            jax.debug.callback(lambda _: seen.append(1), w)
            return w

        jax.block_until_ready(jgo.funmh(MATRICES, f))
        assert seen


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_mesh_may_come_and_go(axis_type):
    mesh, x = mesh_of(axis_type), np.stack([IMAGE] * 4)
    smooth = functools.partial(ndimage.gaussian_filter, sigma=0.5, axes=(1, 2))
    sharded, expected = jax.device_put(x, NamedSharding(mesh, PartitionSpec("batch"))), smooth(x)
    with jax.set_mesh(mesh):
        inside = smooth(sharded)
    for result in inside, smooth(sharded):
        assert result.sharding.is_equivalent_to(sharded.sharding, 3)
        assert_close(result, expected)
    assert not smooth(x).committed
    device = jax.devices("cpu")[1]
    assert smooth(jax.device_put(x, device)).devices() == {device}


def test_deleting_every_new_array_does_no_harm():
    def call():
        return jgo.mask_padding(IMAGE, 4, fill_value=123)

    older = jax.live_arrays()
    expected = np.array(call())
    for x in jax.live_arrays():
        if not any(x is old for old in older):
            x.delete()
    assert_same(call(), expected)
    assert_same(call(), expected)


def test_a_cache_is_bounded_and_is_cleared_with_jax_s():
    cache = Cache(2)
    for i in range(3):
        cache.add(i, i)
    assert list(map(cache.get, range(3))) == [None, 1, 2]
    jax.clear_caches()
    assert cache.get(2) is None
