"""Runs a function on the four CPU devices, in each of JAX's styles of sharding."""

import contextlib
import re

import jax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from tests.support.helpers import mesh_of

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
BATCH, WHOLE = PartitionSpec("batch"), PartitionSpec()
STYLES = ["auto", "explicit", "shard_map"]


def collectives(compiled):
    """The name of each, and a refusal of any inside a loop, which would count for many."""
    text = compiled.as_text()
    pattern = r" (all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)(?:-start)?\("
    assert not re.search(pattern, text[: text.index("\nENTRY")])
    return re.findall(pattern, text)


def on_devices(style, transform, f, x, *shared):
    """transform(f)(x, *shared) with the batch sharded, and its collectives."""
    mesh = mesh_of(EXPLICIT if style == "explicit" else AUTO)
    if style == "shard_map":
        f = jax.shard_map(f, mesh=mesh, in_specs=(BATCH, *[WHOLE] * len(shared)), out_specs=BATCH)
    x = jax.device_put(x, NamedSharding(mesh, BATCH))
    with jax.set_mesh(mesh) if style == "explicit" else contextlib.nullcontext():
        compiled = jax.jit(transform(f)).lower(x, *shared).compile()
        return compiled(x, *shared), collectives(compiled)
