"""Draws eigh-sizes.svg from the file that `jaxgpuops bench eigh-sizes --json FILE` writes."""

import json
import sys
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

report = json.loads(Path(sys.argv[1]).read_text())
figure = Figure(figsize=(7, 4.5), layout="constrained")
axes = figure.subplots()
for label, operation, time in [
    ("jnp.linalg.eigh (cuSOLVER)", "eigh ", "peer_ms"),
    ("jgo.eigh", "eigh ", "ms"),
    ("jgo.eigvalsh", "eigvalsh ", "ms"),
]:
    rows = [row for row in report["rows"] if row["name"].startswith(operation)]
    points = [(row["shape"][-1], 1e6 * row[time] / row["shape"][0]) for row in rows]
    axes.loglog(*zip(*points, strict=True), marker="o", markersize=3, label=label)
ticks = [2, 4, 8, 16, 32, 64, 128]
axes.set_xticks(ticks, map(str, ticks))
axes.set_xticks([], minor=True)
axes.set(xlabel="n", ylabel="nanoseconds for each matrix")
axes.set_title(f"Batches of n x n float32 matrices on an {report['device']}")
axes.grid(alpha=0.3)
axes.legend()
matplotlib.rcParams["svg.fonttype"] = "none"
figure.savefig(Path(__file__).with_name("eigh-sizes.svg"), metadata={"Date": None, "Creator": None})
