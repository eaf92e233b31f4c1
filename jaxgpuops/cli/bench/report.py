"""Prints a run, and how it compares with a stored one."""

from collections.abc import Sequence

from jaxgpuops._core.table import format_table
from jaxgpuops.cli.bench.compare import Comparison
from jaxgpuops.cli.bench.result import Result


def _cells(result: Result, comparison: Comparison | None) -> dict[str, str]:
    cells = {"row": result.name, "ms": f"{result.ms:.4f}"}
    notes = [f"WRONG: error not within {result.most_error:.0e}"] if result.wrong else []
    if comparison and (change := comparison.changes.get(result.name)):
        cells |= {"stored ms": f"{change.stored_ms:.4f}", "change": f"{change.growth:+.1%}"}
        notes += ["SLOWER"] if change.slower else []
    elif comparison:
        cells |= {"stored ms": "", "change": "new"}
    return cells | {
        "peer": result.peer,
        "peer ms": f"{result.peer_ms:.4f}",
        "speedup": f"{result.speedup:.2f}",
        "roofline ms": f"{result.roofline_ms:.4f}",
        "error": f"{result.error:.0e}",
        "first s": f"{result.first_call_s:.1f}",
        "temp MB": f"{result.temporary_bytes / 1e6:.1f}",
        "note": ", ".join(notes),
    }


def print_table(results: Sequence[Result], comparison: Comparison | None) -> None:
    cells = [_cells(result, comparison) for result in results]
    print(format_table(list(cells[0]), [list(row.values()) for row in cells]))


def print_summary(comparison: Comparison, other_setting: str | None) -> None:
    slower = [f"{name}: {comparison.changes[name].growth:+.1%}" for name in comparison.slower]
    print(f"\n{len(slower)} of the {len(comparison.changes)} row(s) in both runs got slower.")
    if other_setting:
        print(f"The stored run used {other_setting}.")
    for title, lines in (
        ("Slower", slower),
        ("New", comparison.new),
        ("Missing", comparison.missing),
    ):
        if lines:
            print(f"\n{title}:", *lines, sep="\n  ")
