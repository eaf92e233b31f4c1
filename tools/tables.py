"""Rewrites the manual's tables of GPU figures from a run of `jaxgpuops bench --json FILE`.

A page marks each table's place with the lines `<!-- table: NAME -->` and `<!-- end -->`.
"""

import argparse
import json
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
STORED_RUN = ROOT / "docs" / "benchmark-h200.json"
PAGES = ROOT / "README.md", ROOT / "docs" / "performance.md"

Run = dict[str, Any]
Row = dict[str, Any]
Table = Iterator[Sequence[str]]  # The header, and then the other lines.

# Each pattern below is matched against a row's "family/name".
HEADLINES = {
    "`correlate`, 3 x 3 / 7 x 7 / 31 x 31 filter on 16 images of 2048 x 2048": (
        r"correlate/.* by (3x3|7x7|31x31) float32"
    ),
    '`convolve` with `method="auto"`, 63 x 63 on those images / 4097 taps / causal, 8192 taps': (
        r"long/(convolve .* by (63x63|4097)|causal .*) float32"
    ),
    "`ndimage.correlate` of 384³ by a star of 25 weights / `ndimage.laplace`": r"stencil/[^,]*",
    "`ndimage.gaussian_filter` of 16 images of 2048 x 2048 / a volume of 384³": (
        r"gaussian/.* (16x2048x2048|384x384x384) .*"
    ),
    "`ndimage.median_filter` of such images, 3 x 3 / 5 x 5 / 7 x 7 / 15 x 15": (
        r"rank/median_filter \d+x2048x2048 .* float32"
    ),
    "`ndimage.maximum_filter`, 15 x 15 / 51 x 51 / a grey / a binary dilation by a disc": (
        r"rank/(maximum_filter 16x.* (15x15|51x51) float32|.* disc .*)"
    ),
    "`conv`, forward, depthwise 3 x 3 / 7 x 7 / 31 x 31 in bfloat16": r"conv/.* bfloat16, forward",
    "`conv`, forward, dense 3 x 3 of 64 / 128 channels / a 7 x 7 first layer, in bfloat16": (
        r"dense/.* by (3x3|7x7) bfloat16 to (64|128), .*forward"
    ),
    "`causal_conv` with SiLU / with its gradients / both on packed documents": (
        r"layers/causal_conv 16x4096x2048 .*"
    ),
    "Training steps in bfloat16: a Mamba-style block / MobileNetV1's / MobileNetV2's / a U-Net": (
        r"models/.* bfloat16, .*"
    ),
    "A ConvNeXt block's training step, in bfloat16 / float32": r"convnext/.*",
    "`eigh`, long float32 batches of 3 x 3 / 8 x 8 / 32 x 32 / 128 x 128": (
        r"eigh/eigh \d{4,}x(3x3|8x8|32x32|128x128) float32"
    ),
    "`eigh`, of 256 matrices of 256 x 256 / 128 of 512 x 512 / 32 of 1024 x 1024": (
        r"eigh-large/eigh (256x256x256|128x512x512|32x1024x1024) float32"
    ),
    "`linalg.svd`, long float32 batches of 3 x 3 / 8 x 8 / 32 x 32": (
        r"linalg/svd \d+x(3x3|8x8|32x32) float32"
    ),
    "`linalg.solve`, of 3 x 3 / 8 x 8 / 32 x 32 / 128 x 128": (
        r"linalg/solve \d+x(3x3|8x8|32x32|128x128) float32"
    ),
    "`fused_vmap` of a 3 x 3 stress by an SVD / its gradient / a Kalman update / its gradient": (
        r"fused/(stress|Kalman) .*"
    ),
    "`mask_padding` of a ragged batch, in place": r"padding/mask_padding .*",
    "`zero_pad` of four blocked layouts, in place": r"padding/zero_pad .*",
}
TIMES = {
    "filters": r"correlate/[^,]*|gaussian/.*",
    "long filters": r"(long|stencil)/[^,]*",
    "rank filters": r"rank/[^,]*",
    "layers": r"(conv|dense)/.*, forward|convnext/.*|resnet/ResNet.*",
    "layers in models": r"(layers|models)/.*",
    "eigh": r"eigh(-large)?/(eigh|powmh) .*|scale/.* eigh .*, pallas",
    "linalg": r"linalg/.*",
    "fused": r"fused/.*",
    "padding": r"padding/.*",
    "team": r"team/.*",
}
RELATIVE_TIMES = {
    "A filter's gradient, over its forward pass": r"correlate/.*, gradient in .*",
    'A filter with a boundary, over `"valid"` with as many outputs': (
        r"correlate/.*, (constant|nearest|reflect|mirror|wrap)"
    ),
    '`method="auto"`, over the fastest of its three ways': r"method/.*",
    "A long filter's or a stencil's gradient, over its forward pass": (
        r"(long|stencil)/.*, gradient .*"
    ),
    "A rank filter's gradient up to 7 x 7, over its forward pass": r"rank/.*, gradient",
    "A depthwise or grouped layer's gradient, over its peer's": (r"conv/(?!.*dilation).* gradient"),
    "A dense layer's gradient, over cuDNN's": r"dense/.* gradient",
    'One pass of a ResNet-50 layer under `"auto"`, over `lax`': r"resnet/conv .*",
    "`eigvalsh` from n = 16, over our `eigh`": r"eigh(-large|-sizes)?/eigvalsh .*",
    "`inv_sqrtmh` of 3 x 3 matrices or its gradient, over our `eigh`": r"eigh/inv_sqrtmh .*",
    '`"auto"` on tiny to huge problems, over the reference': r"auto/.*",
    '`fused_vmap` under `"auto"` on tiny to large samples, over `jax.vmap`': r"fused-sizes/.*",
    "Ten times the batch, over the batch": r"scale/.* times the batch",
    "The host's time for an eager call, over `jnp.add`": r"eager/.*",
}
OVERHEADS = {
    "Filters and Gaussians": r"(correlate|gaussian)/.*",
    "Long filters and stencils": r"(long|stencil)/.*",
    "Filters of 100,000 taps": r"scale/.* by (100000|317x317) .*",
    "Rank filters, gradients included": r"rank/.*",
    "Layers": r"(conv|dense)/.*",
    "Activated, causal and channels-first layers, gradients included": r"layers/.*",
    "`eigh` and matrix functions": r"eigh(-large|-sizes)?/.*",
    "The rest of `linalg`, and `eigh` with `b`": r"linalg(-sizes)?/.*",
    "`fused_vmap`, and the gradients of tiny `eigh` and `logmh`": r"fused(-sizes)?/.*",
    "Padding": r"padding/.*",
}


def _select(run: Run, pattern: str) -> list[Row]:
    rows = [row for row in run["rows"] if re.fullmatch(pattern, f"{row['family']}/{row['name']}")]
    if not rows:
        raise SystemExit(f"No row of the run matches {pattern!r}.")
    return rows


def _figure(value: float, digits: int = 3) -> str:
    return f"{float(f'{value:.{digits}g}'):g}"  # Twice, so that 320 isn't 3.2e+02.


def _setting(run: Run) -> Table:
    yield "GPU", "JAX", "Rows", "Copy rate, TB/s"
    rate = _figure(run["bytes_per_ms"] / 1e9)
    yield run["device"], run["versions"]["jax"], str(len(run["rows"])), rate


def _headlines(run: Run) -> Table:
    yield "Job", "Speed-up"
    for job, pattern in HEADLINES.items():
        yield job, " / ".join(_figure(row["speedup"], 2) for row in _select(run, pattern))


def _times(run: Run, pattern: str) -> Table:
    yield "Row", "Fastest peer", "ms", "Peer ms", "Speed-up", "Roofline ms"
    for row in _select(run, pattern):
        figures = (_figure(row[key]) for key in ("ms", "peer_ms", "speedup", "roofline_ms"))
        yield row["name"], row["peer"], *figures


def _relative_times(run: Run) -> Table:
    yield "Ratio of times", "Rows", "Lowest", "Highest"
    for label, pattern in RELATIVE_TIMES.items():
        ratios = [1 / row["speedup"] for row in _select(run, pattern)]
        yield label, str(len(ratios)), _figure(min(ratios)), _figure(max(ratios))


def _overheads(run: Run) -> Table:
    yield "Rows", "Longest first call, s", "Most temporary memory, MB"
    for label, pattern in OVERHEADS.items():
        rows = _select(run, pattern)
        seconds, size = (max(r[key] for r in rows) for key in ("first_call_s", "temporary_bytes"))
        yield label, f"{seconds:.1f}", f"{size / 1e6:.0f}"


def _eager_calls(run: Run) -> Table:
    yield "Call", "µs", "`jnp.add`, µs"
    for row in _select(run, r"eager/.*"):
        name = row["name"].removeprefix("eager: ")
        yield f"`{name}`", _figure(1000 * row["ms"]), _figure(1000 * row["peer_ms"])


TABLES: dict[str, Callable[[Run], Table]] = {
    "setting": _setting,
    "headlines": _headlines,
    "relative times": _relative_times,
    "overheads": _overheads,
    "eager calls": _eager_calls,
}


def _markdown(name: str, run: Run) -> str:
    header, *lines = _times(run, TIMES[name]) if name in TIMES else TABLES[name](run)
    first, *others = (f"| {' | '.join(cells)} |\n" for cells in (header, *lines))
    return first + "|---" * len(header) + "|\n" + "".join(others)


def with_tables(page: str, run: Run) -> str:
    """The page's text, with every marked table made from the run."""
    return re.sub(
        r"(<!-- table: (.*?) -->\n).*?(<!-- end -->)",
        lambda match: f"{match[1]}\n{_markdown(match[2], run)}\n{match[3]}",
        page,
        flags=re.DOTALL,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, default=STORED_RUN)
    run = json.loads(parser.parse_args().file.read_text())
    for page in PAGES:
        page.write_text(with_tables(page.read_text(encoding="utf-8"), run), encoding="utf-8")


if __name__ == "__main__":
    main()
