"""The `jaxgpuops` command."""

import collections
import functools
import importlib.util
import itertools
import json
import sys
import types

import jax
import numpy as np
import pytest
from PIL import Image

from jaxgpuops.cli import demo, pictures, timing
from jaxgpuops.cli.bench import clock
from jaxgpuops.cli.bench import run as bench
from jaxgpuops.cli.bench.rows import (
    convnext,
    convolution,
    dense,
    eager,
    filtering,
    gaussian,
    linalg,
    padding,
    scaling,
    sweep,
)
from jaxgpuops.cli.bench.rows.row import Row, Total, relative_error
from jaxgpuops.cli.errors import CommandError
from jaxgpuops.cli.main import main
from jaxgpuops.cli.orientation import analyse, pad_into_batch
from pallas_kernels import team

reads_pictures = pytest.mark.skipif(
    not importlib.util.find_spec("OpenImageIO"), reason="needs OpenImageIO"
)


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


@pytest.mark.gpu
def test_demo_on_its_samples(tmp_path, capsys):
    assert main(["demo", "-o", str(tmp_path / "out.png")]) == 0
    printed = capsys.readouterr().out
    assert "GPU time" in printed and float(printed.split("direction: ")[1].split()[0]) < 1e-3


def test_only_ones_own_images_need_the_reader(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "OpenImageIO", None)
    for image in map(pictures.sample, demo.SAMPLES):
        assert (image.ndim, image.min(), image.max()) == (2, 0, 1)
    assert main(["demo", "a.png"]) == 1
    assert "pip install" in capsys.readouterr().err


@reads_pictures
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


@reads_pictures
@pytest.mark.parametrize(
    ("name", "reason"),
    [("missing.png", "No such file"), ("notes.png", "Not a PNG"), (".", "directory")],
)
def test_an_unreadable_image_gets_one_line(name, reason, tmp_path, capfd):
    (tmp_path / "notes.png").write_text("words")
    assert main(["demo", str(tmp_path / name)]) == 1
    (line,) = capfd.readouterr().err.splitlines()
    assert str(tmp_path / name) in line and reason in line


def test_info(capsys):
    assert main(["info"]) == 0
    printed = capsys.readouterr().out
    assert (
        "jaxlib" in printed
        and ("lane_jacobi" if team.present_device() else "no NVIDIA GPU") in printed
    )


@pytest.mark.parametrize(("capability", "reason"), [((7, 5), "too old"), ((13, 0), "doesn't know")])
def test_info_and_bench_say_why_a_gpu_has_no_kernels(capability, reason, monkeypatch, capsys):
    monkeypatch.setattr(team, "present_device", lambda: team.Device("GPU", capability, 40))
    assert (main(["info"]), main(["bench"])) == (0, 1)
    printed = capsys.readouterr()
    assert reason in printed.out.splitlines()[2] and reason in printed.err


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
    for row in *linalg.rows_for_matrices(16, 5, "complex64", 1), *linalg.function_rows(7, "eigh"):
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


@pytest.fixture
def run_bench(monkeypatch, tmp_path):
    """Runs the given families with no GPU, as if every function took 1 ms."""

    def measure(f, *operands, in_place):
        return timing.Timing(f(*operands), ms=1.0, first_call_s=0.0, temporary_bytes=0)

    def run(*families):
        monkeypatch.setattr(bench, "FAMILIES", {f"f{i}": x.copy for i, x in enumerate(families)})
        return main(["bench", "--json", str(tmp_path / "out.json")])

    monkeypatch.setattr(bench, "_ceilings", lambda gpu: bench.Ceilings(1e9, {"float32": 1e9}))
    monkeypatch.setattr(timing, "measure", measure)
    monkeypatch.setattr(team, "present_device", lambda: team.ASSUMED_DEVICE)
    return run


def scaled_row(name, factor, dtype="float32", **options):
    x = np.ones(4, dtype)
    error = functools.partial(relative_error, expected=x)
    return Row(name, lambda x: x * factor, [x], error, 0, 1, {"peer": abs}, **options)


@pytest.mark.parametrize(
    ("right", "wrong", "options"),
    [
        (1 + 1e-5, 1.001, {}),
        (1, np.nan, {}),
        (1, np.inf, {}),
        (1.001, 1.01, {"tf32": True}),
        (1.004, 1.02, {"dtype": jax.numpy.bfloat16}),
        (1 + 1e-12, 1 + 1e-7, {"dtype": "float64"}),
        (1, 1 + 1e-6, {"exact": True}),
    ],
)
def test_bench_fails_a_wrong_result(right, wrong, options, run_bench, tmp_path, capsys):
    good, bad = scaled_row("good", right, **options), scaled_row("bad", wrong, **options)
    assert run_bench([good]) == 0
    capsys.readouterr()
    assert run_bench([good, bad, Total("total", ["good", "bad"], 1)]) == 1
    printed = capsys.readouterr()
    first, *others = printed.out.splitlines()[-3:]
    assert first.split()[-1] == "met" and all("WRONG" in line for line in others)
    assert "2 row(s) gave a wrong result; the first is 'bad'" in printed.err
    rows = json.loads((tmp_path / "out.json").read_text(), parse_constant=pytest.fail)["rows"]
    assert [row["missed"] for row in rows] == [[], ["error"], ["error"]]
    assert rows[2]["error"] == rows[1]["error"]


def test_bench_finds_nan_outside_the_part_that_a_row_checks(run_bench, capsys):
    x = np.float32([np.nan, 1])
    assert run_bench([Row("part", abs, [x], lambda y: float(y[1] - 1), 0, 1, {"peer": abs})]) == 1
    assert "WRONG" in capsys.readouterr().out


def test_bench_refuses_a_repeated_name(run_bench, capsys):
    assert run_bench([scaled_row("same", 1)], [scaled_row("same", 1)]) == 1
    assert "two rows are named 'same'" in capsys.readouterr().err


@pytest.mark.slow
def test_every_row_has_its_own_name_and_a_bound(monkeypatch, x64):
    names = collections.Counter()

    def list_rows():
        for family in bench.FAMILIES.values():
            for row in family():
                names[row.name] += 1
                assert isinstance(row, Total) or row.error_bound <= 1e-2

    # Traced, and on operands that take no memory.
    monkeypatch.setattr(np, "resize", lambda x, shape: np.broadcast_to(x[0], shape))
    monkeypatch.setattr(jax, "device_put", lambda x: x)
    jax.eval_shape(list_rows)
    assert len(names) > 300 and [name for name, count in names.items() if count > 1] == []


@pytest.mark.parametrize("ordinal", [0, 1])
def test_the_clock_is_that_of_jaxs_own_gpu(ordinal, monkeypatch):
    def answer(pointer, value):
        pointer.contents.value = value
        return 0

    driver = types.SimpleNamespace(
        cuInit=lambda flags: 0,
        cuDeviceGet=lambda out, ordinal: answer(out, 7 + ordinal),
        cuDeviceGetAttribute=lambda out, _, gpu: answer(out, {7: 1410, 8: 1980}[gpu.value]),
    )
    device = types.SimpleNamespace(id=5, local_hardware_id=ordinal)
    monkeypatch.setattr(clock.ctypes, "CDLL", lambda name: driver)
    monkeypatch.setattr(clock.compat, "default_device", lambda: device)
    assert clock.peak_khz() == (1410, 1980)[ordinal]
    driver.cuDeviceGet = lambda *_: 101
    with pytest.raises(CommandError, match="status 101"):
        clock.peak_khz()


@pytest.mark.gpu
def test_the_driver_gives_a_clock():
    assert 500_000 < clock.peak_khz() < 4_000_000


@pytest.mark.gpu
def test_bench_writes_json(tmp_path):
    assert main(["bench", "padding", "--json", str(tmp_path / "out.json")]) == 0
    rows = json.loads((tmp_path / "out.json").read_text())["rows"]
    assert len(rows) == 5
    assert all(row["error"] == 0 and row["peer"] in ("where", ".at[].set") for row in rows)


@pytest.mark.parametrize(("name", "reason"), [("out", ".png"), ("nowhere/out.png", "No such file")])
def test_a_bad_output_is_refused_before_the_work(name, reason, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "OpenImageIO", None)  # The samples get this far without it.
    assert main(["demo", "-o", str(tmp_path / name)]) == 1
    printed = capsys.readouterr()
    assert reason in printed.err and not printed.out


@reads_pictures
@pytest.mark.parametrize("output", ["a.png", "folder/../a.png", "symbolic.png", "hard.png"])
def test_the_demo_never_overwrites_an_input(output, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in "a.png", "b.png":
        Image.fromarray(np.uint8(255 * stripes((9, 9), 45))).save(name)
    (tmp_path / "folder").mkdir()
    (tmp_path / "symbolic.png").symlink_to("a.png")
    (tmp_path / "hard.png").hardlink_to("a.png")
    assert main(["demo", "b.png", str(tmp_path / "a.png"), "-o", output]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "it is the input" in line
    assert (tmp_path / "a.png").read_bytes() == (tmp_path / "b.png").read_bytes()
