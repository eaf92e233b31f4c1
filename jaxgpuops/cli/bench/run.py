"""`jaxgpuops bench`: measures the rows, prints and stores them, and compares them."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from jaxgpuops.cli.bench import measure, report, stored
from jaxgpuops.cli.bench.compare import Comparison, compare, other_setting
from jaxgpuops.cli.bench.result import Result
from jaxgpuops.cli.bench.rows import FAMILIES
from jaxgpuops.cli.errors import CommandError, check_writable
from jaxgpuops.cli.info import versions
from pallas_kernels import team


def _supported_gpu() -> team.Device:
    gpu = team.present_device()
    if gpu is None or not gpu.supported:
        reason = gpu.why_unsupported if gpu else "JAX sees no NVIDIA GPU"
        raise CommandError(f"it times GPU kernels, and {reason}.")
    return gpu


def _partial_path(json_path: Path | None) -> Path | None:
    """Where the rows go as they are measured, so that a late failure loses neither run."""
    if json_path and json_path.is_file():  # It may be a pipe.
        return Path(f"{json_path.resolve()}.partial")
    return None


def _measure(
    gpu: team.Device, family: str | None, partial_path: Path | None
) -> tuple[dict[str, Any], list[Result]]:
    """The stored run's header, and the results."""
    results = []
    with jax.enable_x64(True):
        rates = measure.peak_rates(gpu)
        header = {"device": gpu.name, "versions": versions(), **dataclasses.asdict(rates)}
        for result in measure.results([family] if family else FAMILIES, rates):
            results.append(result)
            if partial_path:
                stored.write(partial_path, header, map(vars, results))
    return header, results


def _rows_to_store(
    results: Sequence[Result], kept: Mapping[str, stored.StoredRow], comparison: Comparison | None
) -> list[stored.StoredRow]:
    rows = {**kept, **{result.name: vars(result) for result in results}}
    return [row for name, row in rows.items() if not (comparison and name in comparison.missing)]


def _fail_if_wrong_or_slower(results: Sequence[Result], comparison: Comparison | None) -> None:
    failures = {
        "gave a wrong result": [result.name for result in results if result.wrong],
        "got slower": comparison.slower if comparison else [],
    }
    if sentences := [
        f"{len(names)} row(s) {how}; the first is {names[0]!r}."
        for how, names in failures.items()
        if names
    ]:
        raise CommandError(" ".join(sentences))


def run(family: str | None, json_path: Path | None, compare_path: Path | None) -> None:
    earlier = stored.read(compare_path) if compare_path else None
    gpu = _supported_gpu()
    difference = other_setting(earlier, gpu.name) if earlier else None
    if json_path:
        check_writable(json_path)
    kept: Mapping[str, stored.StoredRow] = {}
    if family and earlier and json_path and compare_path and json_path.samefile(compare_path):
        if difference:
            raise CommandError(
                f"can't update one family in {json_path}, whose other rows used {difference}. "
                "Give --json another file."
            )
        kept = earlier.rows

    partial_path = _partial_path(json_path)
    header, results = _measure(gpu, family, partial_path)
    comparison = compare(results, earlier, family) if earlier else None
    if json_path:
        stored.write(json_path, header, _rows_to_store(results, kept, comparison))
    if partial_path:
        partial_path.unlink()

    copy_rate = header["bytes_per_ms"] / 1e9
    print(f"\n{gpu.name}, JAX {jax.__version__}, copying at {copy_rate:.2f} TB/s\n")
    report.print_table(results, comparison)
    if comparison:
        report.print_summary(comparison, difference)
    _fail_if_wrong_or_slower(results, comparison)
    if comparison and not comparison.changes and not kept:
        raise CommandError(f"{compare_path} has none of these rows; compare with a run that does.")
