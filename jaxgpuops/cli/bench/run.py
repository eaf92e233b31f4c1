"""`jaxgpuops bench`: times each row beside its peer and its floor, and judges it."""

import dataclasses
import json
import math
import sys
from collections.abc import Mapping
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from jaxgpuops._core.table import format_table
from jaxgpuops.cli import timing
from jaxgpuops.cli.bench import clock
from jaxgpuops.cli.bench.rows import FAMILIES
from jaxgpuops.cli.bench.rows.row import Row, Total
from jaxgpuops.cli.errors import CommandError, check_writable
from jaxgpuops.cli.info import versions
from pallas_kernels import team

NEAR_FLOOR = 1.25  # A row this close to its floor has met its target, whatever the peer does.
FIRST_CALL_LIMIT_S = 5


@dataclasses.dataclass(frozen=True)
class Ceilings:
    bytes_per_ms: float  # Read plus written, in a large copy.
    products_per_ms: Mapping[str, float]  # Multiply-adds by dtype or unit, at the highest clock.


@dataclasses.dataclass(frozen=True)
class Result:
    name: str
    shape: tuple[int, ...]  # Of the first operand.
    ms: float
    peer: str
    peer_ms: float
    peers_ms: Mapping[str, float]  # Every peer, the slower ones too.
    speedup: float
    target: float
    floor_ms: float
    error: float
    most_error: float
    first_call_s: float
    temporary_bytes: int
    missed: list[str]


def _ceilings(gpu: team.Device) -> Ceilings:
    x = jax.random.bits(jax.random.key(0), (2**28,), "uint32")
    cycles_per_ms = clock.peak_khz()
    single, double = {(8, 0): (64, 32), (9, 0): (128, 64), (10, 0): (128, 64)}.get(
        gpu.capability, (128, 2)
    )
    # Only Hopper's tensor cores have kernels, so theirs are the rates on every GPU.
    units = {"float32": single, "float64": double, "16-bit tensor": 2048, "32-bit tensor": 1024}
    rates = {unit: count * gpu.sm_count * cycles_per_ms for unit, count in units.items()}
    return Ceilings(2 * x.nbytes / timing.measure(jnp.invert, x).ms, rates)


def _measure(row: Row, ceilings: Ceilings, earlier: Mapping[str, Result]) -> Result:
    functions = row.ours, *row.peers.values()
    if row.eager:
        ours, *others = timing.measure_eager(functions, *row.operands)
    else:
        ours, *others = (timing.measure(f, *row.operands, in_place=row.in_place) for f in functions)
    peers = {name: other.ms for name, other in zip(row.peers, others, strict=True)}
    if row.baseline:
        label, name = row.baseline
        peers[label] = earlier[name].ms
    floor = row.bytes_moved / ceilings.bytes_per_ms
    if row.products:
        rate = ceilings.products_per_ms[row.unit or team.sum_type(row.operands[0].dtype).name]
        floor = max(floor, row.products / rate)
    peers = peers or {"the floor": floor}
    peer = min(peers, key=peers.__getitem__)
    speedup = peers[peer] / ours.ms
    own_bytes = sum(x.nbytes for x in jax.tree.leaves((row.operands, ours.result)))
    near_floor = ours.ms <= NEAR_FLOOR * floor
    # Some rows measure their error on only a part of the result.
    finite = all(jnp.isfinite(x).all() for x in jax.tree.leaves(ours.result))
    error = row.error(ours.result) if finite else math.nan
    met = {
        "error": error <= row.error_bound,  # Which NaN fails.
        "speed": speedup >= row.target or (near_floor and not row.strict),
        "first call": row.whole_program or ours.first_call_s < FIRST_CALL_LIMIT_S,
        "memory": row.whole_program or ours.temporary_bytes < own_bytes,
    }
    return Result(
        name=row.name,
        shape=row.operands[0].shape,
        ms=ours.ms,
        peer=peer,
        peer_ms=peers[peer],
        peers_ms=peers,
        speedup=speedup,
        target=row.target,
        floor_ms=floor,
        error=error,
        most_error=row.error_bound,
        first_call_s=ours.first_call_s,
        temporary_bytes=ours.temporary_bytes,
        missed=[limit for limit, holds in met.items() if not holds],
    )


def _add_up(total: Total, earlier: Mapping[str, Result]) -> Result:
    """Its error, first call and memory are the worst of its rows'."""
    parts = [earlier[name] for name in total.rows]
    ms, peer_ms = sum(part.ms for part in parts), sum(part.peer_ms for part in parts)
    met = {
        "error": not any("error" in part.missed for part in parts),
        "speed": peer_ms / ms >= total.target,
    }
    return Result(
        name=total.name,
        shape=(),
        ms=ms,
        peer=parts[0].peer,
        peer_ms=peer_ms,
        peers_ms={parts[0].peer: peer_ms},
        speedup=peer_ms / ms,
        target=total.target,
        floor_ms=sum(part.floor_ms for part in parts),
        error=float(np.max([part.error for part in parts])),  # Python's max can drop NaN.
        most_error=max(part.most_error for part in parts),
        first_call_s=max(part.first_call_s for part in parts),
        temporary_bytes=max(part.temporary_bytes for part in parts),
        missed=[limit for limit, holds in met.items() if not holds],
    )


def _verdict(result: Result) -> str:
    if "error" in result.missed:
        return f"WRONG: error not within {result.most_error:.0e}"
    return "missed " + ", ".join(result.missed) if result.missed else "met"


def _cells(result: Result) -> dict[str, str]:
    return {
        "row": result.name,
        "ms": f"{result.ms:.4f}",
        "peer": result.peer,
        "peer ms": f"{result.peer_ms:.4f}",
        "speedup": f"{result.speedup:.2f}",
        "target": f"{result.target:.3g}",
        "floor ms": f"{result.floor_ms:.4f}",
        "error": f"{result.error:.0e}",
        "first s": f"{result.first_call_s:.1f}",
        "temp MB": f"{result.temporary_bytes / 1e6:.1f}",
        "verdict": _verdict(result),
    }


def run(family: str | None, json_path: Path | None) -> None:
    gpu = team.present_device()
    if gpu is None or not gpu.supported:
        reason = gpu.why_unsupported if gpu else "JAX sees no NVIDIA GPU"
        raise CommandError(f"it times GPU kernels, and {reason}.")
    if json_path:
        check_writable(json_path)
    results: dict[str, Result] = {}
    with jax.enable_x64(True):
        ceilings = _ceilings(gpu)
        for name in [family] if family else FAMILIES:
            for row in FAMILIES[name]():
                if row.name in results:
                    raise CommandError(
                        f"two rows are named {row.name!r}; rename the one in {name}."
                    )
                print(f"{row.name} ... ", end="", file=sys.stderr, flush=True)
                if isinstance(row, Total):
                    results[row.name] = _add_up(row, results)
                else:
                    results[row.name] = _measure(row, ceilings, results)
                print(f"{results[row.name].ms:.4f} ms", file=sys.stderr)

    print(
        f"\n{gpu.name}, JAX {jax.__version__}, copying at {ceilings.bytes_per_ms / 1e9:.2f} TB/s\n"
    )
    cells = [_cells(result) for result in results.values()]
    print(format_table(list(cells[0]), [list(row.values()) for row in cells]))
    if json_path:
        rows = [
            # JSON has no NaN.
            {**dataclasses.asdict(r), "error": r.error if math.isfinite(r.error) else None}
            for r in results.values()
        ]
        report = {
            "device": gpu.name,
            "versions": versions(),
            **dataclasses.asdict(ceilings),
            "rows": rows,
        }
        json_path.write_text(json.dumps(report, indent=2) + "\n")
    if wrong := [name for name, result in results.items() if "error" in result.missed]:
        raise CommandError(f"{len(wrong)} row(s) gave a wrong result; the first is {wrong[0]!r}.")
