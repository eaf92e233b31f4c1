"""Times each row beside its peers and its roofline, and checks its result."""

import dataclasses
import math
import sys
from collections.abc import Iterable, Iterator, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from jaxgpuops.cli import timing
from jaxgpuops.cli.bench import clock
from jaxgpuops.cli.bench.result import Result
from jaxgpuops.cli.bench.rows import FAMILIES
from jaxgpuops.cli.bench.rows.row import Row, Total
from jaxgpuops.cli.errors import CommandError
from pallas_kernels import team


@dataclasses.dataclass(frozen=True)
class PeakRates:
    bytes_per_ms: float  # Read plus written, in a large copy.
    products_per_ms: Mapping[str, float]  # Multiply-adds by dtype or unit, at the highest clock.


def peak_rates(gpu: team.Device) -> PeakRates:
    x = jax.random.bits(jax.random.key(0), (2**28,), "uint32")
    cycles_per_ms = clock.peak_khz()
    single, double = {(8, 0): (64, 32), (9, 0): (128, 64), (10, 0): (128, 64)}.get(
        gpu.capability, (128, 2)
    )
    # Only Hopper's tensor cores have kernels, so theirs are the rates on every GPU.
    units = {"float32": single, "float64": double, "16-bit tensor": 2048, "32-bit tensor": 1024}
    rates = {unit: count * gpu.sm_count * cycles_per_ms for unit, count in units.items()}
    return PeakRates(2 * x.nbytes / timing.measure(jnp.invert, x).ms, rates)


def _roofline_ms(row: Row, rates: PeakRates) -> float:
    moving = row.bytes_moved / rates.bytes_per_ms
    if not row.products:
        return moving
    unit = row.unit or team.sum_type(row.operands[0].dtype).name
    return max(moving, row.products / rates.products_per_ms[unit])


def _measure(row: Row, family: str, rates: PeakRates, earlier: Mapping[str, Result]) -> Result:
    functions = row.ours, *row.peers.values()
    if row.eager:
        ours, *others = timing.measure_eager(functions, *row.operands)
    else:
        ours, *others = (timing.measure(f, *row.operands, in_place=row.in_place) for f in functions)
    peers = {name: other.ms for name, other in zip(row.peers, others, strict=True)}
    if row.baseline:
        label, name = row.baseline
        peers[label] = earlier[name].ms
    roofline_ms = _roofline_ms(row, rates)
    peers = peers or {"the roofline": roofline_ms}
    peer = min(peers, key=peers.__getitem__)
    # Some rows measure their error on only a part of the result.
    finite = all(jnp.isfinite(x).all() for x in jax.tree.leaves(ours.result))
    error = row.error(ours.result) if finite else math.nan
    return Result(
        name=row.name,
        family=family,
        shape=row.operands[0].shape,
        ms=ours.ms,
        peer=peer,
        peer_ms=peers[peer],
        peers_ms=peers,
        speedup=peers[peer] / ours.ms,
        roofline_ms=roofline_ms,
        error=error,
        most_error=row.error_bound,
        wrong=not error <= row.error_bound,  # NaN is wrong too.
        first_call_s=ours.first_call_s,
        temporary_bytes=ours.temporary_bytes,
        eager=row.eager,
    )


def _add_up(total: Total, family: str, earlier: Mapping[str, Result]) -> Result:
    """Its error, first call and memory are the worst of its rows'."""
    parts = [earlier[name] for name in total.rows]
    ms, peer_ms = sum(part.ms for part in parts), sum(part.peer_ms for part in parts)
    return Result(
        name=total.name,
        family=family,
        shape=(),
        ms=ms,
        peer=parts[0].peer,
        peer_ms=peer_ms,
        peers_ms={parts[0].peer: peer_ms},
        speedup=peer_ms / ms,
        roofline_ms=sum(part.roofline_ms for part in parts),
        error=float(np.max([part.error for part in parts])),  # Python's max can drop NaN.
        most_error=max(part.most_error for part in parts),
        wrong=any(part.wrong for part in parts),
        first_call_s=max(part.first_call_s for part in parts),
        temporary_bytes=max(part.temporary_bytes for part in parts),
        eager=False,
    )


def results(families: Iterable[str], rates: PeakRates) -> Iterator[Result]:
    """JAX needs 64-bit types on. Progress goes to standard error."""
    earlier: dict[str, Result] = {}
    for family in families:
        for row in FAMILIES[family]():
            if row.name in earlier:
                raise CommandError(f"two rows are named {row.name!r}; rename the one in {family}.")
            print(f"{row.name} ... ", end="", file=sys.stderr, flush=True)
            if isinstance(row, Total):
                earlier[row.name] = _add_up(row, family, earlier)
            else:
                earlier[row.name] = _measure(row, family, rates, earlier)
            print(f"{earlier[row.name].ms:.4f} ms", file=sys.stderr)
            yield earlier[row.name]
