"""Draws the manual's plots from a run of `jaxgpuops bench --json FILE`, by default the H200's."""

import argparse
import json
import re
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"

# For each line of the overview, the names of its rows.
FAMILIES = {
    "correlate": r"correlate [^,]*",
    "long filters, stencils": r"(causal |periodic )?(convolve|ndimage)[^,]*",
    "gaussian_filter": r"gaussian_filter .*",
    "rank filters, morphology": r"(median_filter|maximum_filter|\w+_dilation) [^,]*",
    "conv, depthwise and grouped": r"conv (?!.* to ).*",
    "conv, dense": r"conv .*, pallas, .*",
    "causal_conv": r"causal_conv .*",
    "eigh": r"eigh .*",
    "linalg": r"(svd|cholesky|solve|inv|qr|generalised eigh|polar|lstsq) .*",
    "fused_vmap": r"(stress|Kalman) .*",
    "mask_padding, zero_pad": r"(mask_padding|zero_pad) .*",
}


def draw_speedups(axes: Axes, rows: list[dict[str, Any]]) -> None:
    with_peers = [row for row in rows if row["peer"] != "the roofline"]
    for place, pattern in enumerate(FAMILIES.values()):
        chosen = [r for r in with_peers if re.fullmatch(pattern, r["name"])]
        axes.semilogx([row["speedup"] for row in chosen], [place] * len(chosen), "o", alpha=0.5)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(FAMILIES)), FAMILIES)
    axes.invert_yaxis()
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set(xlabel="the fastest stock JAX's time over ours", title="Speed-up of each row")


def _draw_sizes(axes: Axes, rows: list[dict[str, Any]], lines: list[tuple[str, str, str]]) -> None:
    for label, operation, time in lines:
        pattern = rf"{operation} \d+x(\d+)x\1 float32"
        chosen = [row for row in rows if re.fullmatch(pattern, row["name"])]
        # The longest batch of each size is the last to be stored.
        shapes = sorted((row["shape"][-1], row["shape"][0], row[time]) for row in chosen)
        filling = [(n, batch, ms) for n, batch, ms in shapes if batch >= min(10**6, 2**23 / n**2)]
        points = {n: 1e6 * ms / batch for n, batch, ms in filling}
        axes.loglog(list(points), list(points.values()), marker="o", markersize=3, label=label)
    ticks = [2**i for i in range(1, max(points).bit_length())]
    axes.set_xticks(ticks, map(str, ticks))
    axes.set_xticks([], minor=True)
    axes.set(xlabel="n", ylabel="nanoseconds for each matrix", title="n x n float32 matrices")
    axes.legend()


def draw_eigh_sizes(axes: Axes, rows: list[dict[str, Any]]) -> None:
    ours = [(f"jgo.{name}", name, "ms") for name in ("eigh", "eigvalsh")]
    _draw_sizes(axes, rows, [("jnp.linalg.eigh (cuSOLVER)", "eigh", "peer_ms"), *ours])


def draw_linalg_sizes(axes: Axes, rows: list[dict[str, Any]]) -> None:
    names = "svd", "qr", "solve", "cholesky"
    _draw_sizes(axes, rows, [(f"linalg.{name}", name, "ms") for name in names])


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file", nargs="?", type=Path, default=DOCS / "benchmark-h200.json")
report = json.loads(parser.parse_args().file.read_text())
matplotlib.rcParams["svg.fonttype"] = "none"
matplotlib.rcParams["svg.hashsalt"] = "jaxgpuops"  # Or each run gives the elements new ids.
for name, draw, height in [
    ("speed-ups", draw_speedups, 3),
    ("eigh-sizes", draw_eigh_sizes, 4.5),
    ("linalg-sizes", draw_linalg_sizes, 4.5),
]:
    figure = Figure(figsize=(7, height), layout="constrained")
    axes = figure.subplots()
    draw(axes, report["rows"])
    axes.set_title(f"{axes.get_title()}, on an {report['device']}")
    axes.grid(alpha=0.3)
    figure.savefig(DOCS / f"{name}.svg", metadata={"Date": None, "Creator": None})
