"""`jaxgpuops demo`: reads images, runs the analysis on the kernels, checks it and draws it."""

import functools
import importlib.util
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np

import jaxgpuops as jgo
from jaxgpuops._core.choice import Implementation
from jaxgpuops.cli import timing
from jaxgpuops.cli.errors import CommandError, check_writable
from jaxgpuops.cli.orientation import analyse, pad_into_batch
from pallas_kernels import team

SAMPLES = "camera", "coins", "text"  # scikit-image ships these, so nothing is downloaded.
FORMATS = ".png", ".jpg", ".pdf", ".svg"


def _read(path: Path) -> np.ndarray:
    """The image in grey, from 0 to 1."""
    from PIL import Image, ImageOps

    try:
        with Image.open(path) as image:
            grey = np.asarray(ImageOps.exif_transpose(image).convert("F"), np.float64)
    except Image.UnidentifiedImageError:
        raise CommandError(f"can't read {path}: it is not an image that Pillow knows.") from None
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise CommandError.from_file("read", path, error) from None
    grey = np.nan_to_num(grey, posinf=0, neginf=0)
    return (grey - grey.min()) / (np.ptp(grey) or 1)


def _samples() -> list[Path]:
    from skimage import data

    return [Path(data.data_dir, f"{name}.png") for name in SAMPLES]


def _draw(
    paths: Sequence[Path],
    images: Sequence[np.ndarray],
    angles: np.ndarray,
    coherences: np.ndarray,
    output: Path,
) -> None:
    from matplotlib.figure import Figure

    ratios = [np.clip(image.shape[0] / image.shape[1], 0.25, 2) for image in images]
    figure = Figure(figsize=(12, 3.8 * sum(ratios) + 0.4 * len(images) + 0.8), layout="constrained")
    grid = figure.subplots(len(images), 3, squeeze=False, height_ratios=ratios)
    for axes, path, image, angle, coherence in zip(
        grid, paths, images, angles, coherences, strict=True
    ):
        height, width = image.shape
        angle, coherence = np.degrees(angle[:height, :width]), coherence[:height, :width]
        axes[0].imshow(image, cmap="gray")
        axes[0].set_title(f"{path.name}, {width} x {height}", parse_math=False)
        axes[1].imshow(np.zeros_like(image), cmap="gray")
        hues = axes[1].imshow(
            angle, cmap="hsv", vmin=0, vmax=180, alpha=coherence**2, interpolation_stage="rgba"
        )
        axes[1].set_title("orientation, bright where coherent")
        shades = axes[2].imshow(coherence, cmap="magma", vmin=0, vmax=1)
        axes[2].set_title("coherence")
        for axis in axes:
            axis.set_axis_off()
    figure.colorbar(
        hues,
        ax=grid[-1, 1],
        location="bottom",
        ticks=range(0, 181, 45),
        label="degrees from horizontal",
    )
    figure.colorbar(shades, ax=grid[-1, 2], location="bottom")
    figure.savefig(output, dpi=90)


def run(paths: Sequence[Path], output: Path) -> None:
    if not all(map(importlib.util.find_spec, ("matplotlib", "PIL", "skimage"))):
        raise CommandError('it needs the "demo" extra: pip install matplotlib pillow scikit-image')
    paths = paths or _samples()
    images = [_read(path) for path in paths]
    if output.suffix.lower() not in FORMATS:
        raise CommandError(f"can't write {output}: its name must end in {', '.join(FORMATS)}.")
    check_writable(output)
    operands = jax.device_put(pad_into_batch(images))
    print(f"{len(images)} image(s), padded into a batch of shape {operands[0].shape}.")

    gpu = team.present_device()
    on_gpu = gpu is not None and gpu.supported
    implementation: Implementation = "pallas" if on_gpu else "interpret"
    if gpu and on_gpu:
        print(f"Running the kernels on {gpu.name}.")
    else:
        print("No supported NVIDIA GPU, so the same kernels run in the interpreter, which is slow.")
    ours, reference = (
        functools.partial(analyse, implementation=i) for i in (implementation, "reference")
    )
    print(f"\n{jgo.explain(ours, *operands)}\n", flush=True)

    (angle, coherence), (expected_angle, expected_coherence) = jax.device_get(
        (ours(*operands), reference(*operands))
    )
    # An angle means nothing where coherence is zero, so compare the two as one vector.
    distance = abs(
        coherence * np.exp(2j * angle) - expected_coherence * np.exp(2j * expected_angle)
    )
    print(f"Largest distance from the reference, in coherence x direction: {distance.max():.1e}")
    if on_gpu:
        fast, slow = (timing.measure(f, *operands).ms for f in (ours, reference))
        print(f"GPU time: {fast:.3f} ms on the kernels, {slow:.3f} ms on the reference.")
    _draw(paths, images, angle, coherence, output)
    print(f"Wrote {output}")
