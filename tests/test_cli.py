"""The `jaxgpuops` command."""

import dataclasses
import itertools
import json

import jax
import numpy as np
import pytest
from PIL import Image

from jaxgpuops.cli import bench, timing
from jaxgpuops.cli.main import main
from jaxgpuops.cli.orientation import analyse, pad_into_batch
from jaxgpuops.cli.rows import (
    convnext,
    convolution,
    dense,
    eager,
    eigen,
    filtering,
    gaussian,
    padding,
    scaling,
    sweep,
)
from pallas_kernels import team


def stripes(shape, degrees):
    rows, columns = np.indices(shape)
    across = columns * np.sin(np.radians(degrees)) + rows * np.cos(np.radians(degrees))
    return np.float32(0.5 + 0.5 * np.sin(across / 2))


def test_the_analysis_finds_the_angle_of_stripes_whatever_they_are_batched_with():
    images = stripes((50, 70), 30), stripes((64, 45), 110)
    angle, coherence = analyse(*pad_into_batch(images), "auto")
    np.testing.assert_allclose(np.degrees(angle[:, 25, 25]), [30, 110], atol=0.5)
    assert (coherence[:, 25, 25] > 0.99).all() and np.isfinite(angle).all()
    _, alone = analyse(*pad_into_batch(images[:1]), "auto")
    np.testing.assert_allclose(coherence[0, :50], alone[0], atol=1e-5)


@pytest.mark.slow
def test_demo_on_a_colour_image_and_a_16_bit_one(tmp_path, capsys):
    Image.fromarray(np.uint8(255 * stripes((40, 30), 45))).convert("RGBA").save(tmp_path / "a.png")
    Image.fromarray(np.uint16(60_000 * stripes((20, 50), 0))).save(tmp_path / "b.tif")
    assert (
        main(
            [
                "demo",
                str(tmp_path / "a.png"),
                str(tmp_path / "b.tif"),
                "-o",
                str(tmp_path / "out.png"),
            ]
        )
        == 0
    )
    printed = capsys.readouterr().out
    assert all(kernel in printed for kernel in ("tiled", "ragged", "lane_jacobi"))
    assert ("GPU time" if team.present_device() else "interpreter") in printed
    assert float(printed.split("direction: ")[1].split()[0]) < 1e-3
    assert np.ptp(np.asarray(Image.open(tmp_path / "out.png"))) > 200


@pytest.mark.parametrize(
    ("name", "reason"),
    [("missing.png", "No such file"), ("notes.png", "not an image"), (".", "directory")],
)
def test_an_unreadable_image_gets_one_line(name, reason, tmp_path, capsys):
    (tmp_path / "notes.png").write_text("words")
    assert main(["demo", str(tmp_path / name)]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert str(tmp_path / name) in line and reason in line


def test_info(capsys):
    assert main(["info"]) == 0
    printed = capsys.readouterr().out
    assert (
        "jaxlib" in printed
        and ("lane_jacobi" if team.present_device() else "no NVIDIA GPU") in printed
    )


def test_bench_refuses_a_cpu(monkeypatch, capsys):
    monkeypatch.setattr(team, "present_device", lambda: None)
    assert main(["bench"]) == 1
    assert "NVIDIA GPU" in capsys.readouterr().err


def test_the_benchmarks_error_check_passes_right_answers_only(x64):
    for row in (
        *filtering.rows_for_filter((2, 9, 12), (3, 4), "float32", target=1),
        filtering.method_row((2, 9, 12), (3, 4), "float32"),
        gaussian.gaussian_row((2, 9, 12), 1, (1, 2), target=1),
        padding.blocked_row(8, (2, 11, 3, 3), "float32", target=1),
    ):
        for f in (row.ours, *row.peers.values()):
            assert row.error(f(*row.operands)) < 1e-5 < row.error(1.01 * f(*row.operands))


@pytest.mark.parametrize(
    ("layer", "peer"),
    [
        (convolution.Layer((2, 7, 6, 8), (3, 2), "float32", width=2, dilation=2), "by_lax"),
        (convolution.Layer((2, 9, 3), (4,), "float32", causal=True), "by_slices"),
        (convolution.Layer((2, 7, 6, 3), (3, 2), "float32", 3, outputs=5, stride=2), "by_lax"),
    ],
)
def test_the_benchmarks_conv_error_checks_pass_right_answers_only(layer, peer, x64):
    rows = list(convolution.rows_for_layer(layer, (1, 1, 1), peer=getattr(type(layer), peer)))
    with jax.default_matmul_precision("highest"):
        for row in rows:
            for f in (row.ours, *row.peers.values()):
                assert row.error(f(*row.operands)) < 1e-5 < row.error(1.01 * f(*row.operands))
        assert layer.products == rows[0].ours(*map(jax.numpy.ones_like, rows[0].operands)).sum()


def test_the_benchmark_has_the_23_distinct_layers_of_resnet_50():
    layers = dense.resnet_layers(1)
    assert len(layers) == 23
    assert (layers[0].shapes[2], layers[-2].shapes[0]) == ((1, 112, 112, 64), (1, 7, 7, 2048))


def test_the_benchmarks_training_step_agrees_with_lax(x64):
    row = convnext.step_row((2, 8, 8, 4), "float32")
    with jax.default_matmul_precision("highest"):
        gradient, parameters = jax.jit(row.ours)(*row.operands)
        assert row.error((gradient, parameters)) < 1e-5 < row.error((1.01 * gradient, parameters))


def test_the_benchmarks_eigh_error_checks_pass_right_answers_only(x64):
    for row in *eigen.rows_for_matrices(16, 5, "complex64", 1), *eigen.function_rows(7, "eigh"):
        result = jax.jit(row.ours)(*row.operands)
        assert row.error(result) < 1e-5 < row.error(jax.tree.map(lambda x: 1.01 * x, result))


@pytest.mark.slow
def test_the_benchmarks_sweep_growth_and_eager_checks_pass_right_answers_only(x64):
    forward, _, summed = convolution.rows_for_layer(
        convolution.Layer((2, 7, 6, 4), (3, 2), "float32"), (0, 0, 0)
    )
    for row in (
        *itertools.islice(sweep.auto_rows(), 12),
        *scaling.rows_for_growth(forward, batched=(0, 2)),
        *scaling.rows_for_growth(summed, batched=(0, 2), sums=True),
        *eager.eager_rows(),
    ):
        result = row.ours(*row.operands)
        assert row.error(result) < 1e-5 < row.error(jax.tree.map(lambda x: 1.01 * x, result))


def test_timing_eager_calls_returns_each_ones_result():
    timings = timing.measure_eager([jax.numpy.negative, jax.numpy.square], np.float32(2))
    assert [one.result for one in timings] == [-2, 4]


def test_a_row_in_two_families_keeps_its_first_target(monkeypatch, tmp_path):
    def measure(f, *operands, in_place):
        return timing.Timing(f(*operands), ms=1.0, first_call_s=0.0, temporary_bytes=0)

    strict = gaussian.gaussian_row((2, 9, 12), 1, (1, 2), target=300)
    lenient = dataclasses.replace(strict, target=1)
    monkeypatch.setattr(bench, "FAMILIES", {"first": lambda: [strict], "second": lambda: [lenient]})
    monkeypatch.setattr(bench, "_ceilings", lambda gpu: bench.Ceilings(1e9, {"float32": 1e9}))
    monkeypatch.setattr(timing, "measure", measure)
    monkeypatch.setattr(team, "present_device", lambda: team.ASSUMED_DEVICE)
    bench.run(None, tmp_path / "out.json")
    (row,) = json.loads((tmp_path / "out.json").read_text())["rows"]
    assert (row["target"], row["missed"]) == (300, ["speed"])


@pytest.mark.gpu
def test_bench_writes_json(tmp_path):
    assert main(["bench", "padding", "--json", str(tmp_path / "out.json")]) == 0
    rows = json.loads((tmp_path / "out.json").read_text())["rows"]
    assert len(rows) == 5
    assert all(row["error"] == 0 and row["peer"] in ("where", ".at[].set") for row in rows)


@pytest.mark.parametrize(("name", "reason"), [("out", ".png"), ("nowhere/out.png", "No such file")])
def test_a_bad_output_is_refused_before_the_work(name, reason, tmp_path, capsys):
    assert main(["demo", "-o", str(tmp_path / name)]) == 1
    printed = capsys.readouterr()
    assert reason in printed.err and not printed.out
