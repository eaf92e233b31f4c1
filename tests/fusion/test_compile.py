"""Each kind of fused kernel compiles to machine code for sm_90, with or without a GPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxgpuops as jgo
from tests.support.offline import CAN_COMPILE, compile_for_gpu

pytestmark = pytest.mark.skipif(
    not CAN_COMPILE, reason="needs JAX's CUDA plugin, which is for Linux"
)


def fused(f, *axes):
    return jgo.fused_vmap(f, *axes, implementation="pallas")


def launches_and_bytes(f, *operands):
    """The bytes are those of temporary arrays."""
    compiled = compile_for_gpu(f, *operands)
    launches = compiled.as_text().count('custom_call_target="mosaic_gpu')
    return launches, compiled.memory_analysis().temp_size_in_bytes


DTYPES = {
    "narrow": ["bool", "int8", "uint16", "float16", "bfloat16", "float32", "complex64"],
    "wide": ["int64", "uint64", "float64", "complex128"],
}


@pytest.mark.quick("narrow-3-0")
@pytest.mark.parametrize("axis", [0, -1])
@pytest.mark.parametrize("size", [1, 2, 3, 4, 6, 16, 24])
@pytest.mark.parametrize("kind", DTYPES)
def test_every_type_and_layout_needs_no_copy(kind, size, axis, x64):
    shape = (100_001, size) if axis == 0 else (size, 100_001)
    f = fused(lambda *xs: [jnp.roll(x, 1) * x for x in xs], axis, axis)
    launches, temporary = launches_and_bytes(f, *((shape, dtype) for dtype in DTYPES[kind]))
    assert launches == 1 and temporary < 4096


@pytest.mark.quick("bfloat16-turns")
@pytest.mark.parametrize(
    ("batch", "outer_axis", "inner_axis", "launches"),
    [
        pytest.param((1, 2**20 + 1), None, None, 2, id="turns"),
        pytest.param((1, 1001), None, None, 2, id="one turn"),
        pytest.param((100_001, 3), 0, None, 1, id="inner"),
        pytest.param((1001, 1001), None, 0, 2, id="outer"),
    ],
)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64", "complex64"])
def test_sums_need_no_copy_for_each_sample(dtype, batch, outer_axis, inner_axis, launches, x64):
    def gradients(x, w):
        f = jax.vmap(fused(lambda x, w: x * w * w[0], (0, inner_axis)), (0, outer_axis))
        return jax.vjp(f, x, w)[1](x)

    own = [n for n, axis in zip(batch, (outer_axis, inner_axis), strict=True) if axis == 0]
    found, temporary = launches_and_bytes(gradients, ((*batch, 3), dtype), ((*own, 3), dtype))
    assert found == launches
    assert temporary < np.prod(batch) * 3 * np.dtype(dtype).itemsize / 2 + 4096


@pytest.mark.quick("float32")
@pytest.mark.parametrize("dtype", ["bool", "int8", "bfloat16", "float32", "complex128"])
def test_tables_loops_and_branches(dtype, x64):
    def f(table, own, i):
        last = lax.while_loop(lambda i: table[i, 0] != own[i % 9], lambda i: i + 1, i)
        return lax.cond(i > 0, lambda: table.at[last].get(mode="fill"), lambda: own[:3])

    operands = ((10_000, 3), dtype), ((5000, 1001), dtype), ((1001,), "int32")
    launches, temporary = launches_and_bytes(fused(f, (None, 1, 0)), *operands)
    assert launches == 1 and temporary < 4096


@pytest.mark.exhaustive
@pytest.mark.parametrize("axis", [0, -1])
def test_past_2_to_the_31_elements(axis):
    def gradients(x, w):
        return jax.vjp(fused(jnp.multiply, (axis, None), axis), x, w)[1](x)

    shape = np.roll([2**30 + 5, 3], axis).tolist()
    assert launches_and_bytes(gradients, (shape, "float16"), ((3,), "float16"))[0] == 2
