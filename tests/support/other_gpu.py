"""`python -m tests.support.other_gpu NAME` compiles every kernel for that GPU."""

import functools
import sys

import jax
import jax.numpy as jnp
from jax.experimental.mosaic.gpu import core, utils

import jaxgpuops as jgo
from pallas_kernels import team
from tests.support.offline import compile_for_gpu


def own_kernel(x):
    def body(member, x):
        half = jnp.tanh(member.load(x, member.team_rank).astype("bfloat16"))
        return member.team_scan(member.vector_reduce(half, jgo.team.Max)) * jnp.arange(9)

    return jgo.team.parallel_reduce(body, jgo.team.TeamPolicy(2, 25, 2), x)


def everything(x, small, large):
    kernel = {"implementation": "pallas"}  # These are too small for "auto" to take one.
    x = jgo.convolve(jgo.mask_padding(x, 77, **kernel), small, "same", **kernel)
    x = jgo.zero_pad(
        jgo.ndimage.gaussian_filter(x, 1), jgo.BlockedLayout("A300a", (89_999,)), **kernel
    )
    x = jgo.expmh(jgo.convolve(x, large, "same").reshape(-1, 3, 3))
    images, weights = x.reshape(25, 30, 30, 4).astype("bfloat16"), small[:4, :, None, None]
    y, transpose = jax.vjp(
        functools.partial(jgo.conv, **kernel), images, weights.astype("bfloat16")
    )
    dense = jnp.tile(weights, (4, 1, 3, 4)).astype("bfloat16")  # Hopper's kernel would not compile.
    wide = [jgo.conv(y, dense, implementation=how) for how in ("auto", "pallas")]
    long = functools.partial(jgo.convolve, axes=(1, 2), method="fft", **kernel)
    causal = functools.partial(jgo.causal_conv, activation=jax.nn.silu, lengths=[9] * 25)
    return (
        jgo.eigh(x.reshape(-1, 20, 20)),
        jgo.eigh(x.reshape(300, 300), **kernel),
        transpose(y),
        wide,
        jax.value_and_grad(lambda w: causal(images[:, 0], w).sum())(weights[..., 0]),
        own_kernel(small),
        jax.value_and_grad(lambda k: jgo.ndimage.laplace(long(images, k), mode="wrap").sum())(
            large[:20, :20]
        ),
    )


if __name__ == "__main__":
    device = team.named_device(sys.argv[1])
    # Mosaic reads the architecture off the default device, as the planner does.
    core._infer_arch = utils._infer_arch = lambda: device.capability
    team.present_device = lambda: device
    operands = ((300, 300), "float32"), ((5, 5), "float32"), ((200, 200), "float32")
    compiled = compile_for_gpu(everything, *operands, capability=device.capability)
    print(compiled.as_text().count('custom_call_target="mosaic_gpu'), "kernels")
