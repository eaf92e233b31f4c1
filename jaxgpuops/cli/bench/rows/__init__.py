"""What the benchmark measures."""

from collections.abc import Callable, Iterable

from jaxgpuops.cli.bench.rows import (
    convnext,
    convolution,
    dense,
    eager,
    factorisations,
    filtering,
    fusion,
    fusion_sweep,
    gaussian,
    layers,
    linalg,
    long_filters,
    models,
    padding,
    rank_filters,
    scaling,
    sweep,
    team,
)
from jaxgpuops.cli.bench.rows.row import Row, Total

FAMILIES: dict[str, Callable[[], Iterable[Row | Total]]] = {
    "correlate": filtering.correlate_rows,
    "method": filtering.method_rows,
    "long": long_filters.long_rows,
    "stencil": long_filters.stencil_rows,
    "gaussian": gaussian.gaussian_rows,
    "rank": rank_filters.rank_rows,
    "conv": convolution.conv_rows,
    "convnext": convnext.step_rows,
    "dense": dense.dense_rows,
    "resnet": dense.resnet_rows,
    "layers": layers.layer_rows,
    "models": models.model_rows,
    "eigh": linalg.eigh_rows,
    "eigh-large": linalg.large_rows,
    "eigh-sizes": linalg.size_rows,
    "linalg": factorisations.linalg_rows,
    "linalg-sizes": factorisations.size_rows,
    "fused": fusion.fused_rows,
    "fused-sizes": fusion_sweep.size_rows,
    "padding": padding.padding_rows,
    "team": team.team_rows,
    "auto": sweep.auto_rows,
    "scale": scaling.scale_rows,
    "eager": eager.eager_rows,
}
