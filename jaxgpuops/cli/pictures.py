"""Reads the demo's images."""

from pathlib import Path

import numpy as np

from jaxgpuops.cli.errors import CommandError, check_readable

LUMA = 0.299, 0.587, 0.114
FARTHEST = 1000  # From the median level, in median distances from it. No 8-bit level is so far.


def sample(name: str) -> np.ndarray:
    """One of scikit-image's grey photographs, from 0 to 1."""
    from skimage import data

    return _stretched(getattr(data, name)().astype(np.float64))


def read_grey(path: Path) -> np.ndarray:
    """The image upright and in grey, from 0 to 1."""
    # Pillow, imageio and OpenCV each scramble some kinds of TIFF, and report nothing.
    import OpenImageIO as oiio

    check_readable(path)
    oiio.attribute("imageinput:strict", 1)  # Or half a JPEG passes for a whole one.
    file = oiio.ImageInput.open(str(path))
    stored = file and file.read_image(oiio.DOUBLE)
    if file is None or stored is None or file.has_error:
        reason = (file or oiio).geterror().partition("\n")[0].partition(". ")[0].rstrip(".")
        raise CommandError(f"can't read {path}: {reason}.")
    image = oiio.ImageBuf(stored)
    image.orientation = file.spec().get_int_attribute("Orientation", 1)
    pixels = np.asarray(oiio.ImageBufAlgo.reorient(image).get_pixels(oiio.DOUBLE))
    with np.errstate(invalid="ignore"):
        grey = pixels[..., :3] @ LUMA if pixels.shape[-1] >= 3 else pixels[..., 0]
    return _stretched(grey)


def _stretched(grey: np.ndarray) -> np.ndarray:
    """Clips marks for missing data, such as NaN or -3.4e38, which would flatten all the rest."""
    levels = np.unique(grey[np.isfinite(grey)])  # So a mark counts once, whatever its area.
    if levels.size < 2:
        return np.zeros_like(grey)
    distances = abs(levels - np.median(levels))
    low, high = levels[distances / FARTHEST <= np.median(distances)][[0, -1]]
    return (np.clip(np.nan_to_num(grey, nan=low), low, high) - low) / (high - low)
