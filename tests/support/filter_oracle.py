"""Correlation in NumPy, sharing no code with the package."""

import numpy as np

BOUNDARIES = {
    "constant": "constant",
    "nearest": "edge",
    "reflect": "symmetric",
    "mirror": "reflect",
    "wrap": "wrap",
}
MODES = "full", "same", "valid"


def correlate(x, kernel, mode="full", axes=None, boundary="constant", fill_value=0):
    """In the operands' common type, with no conjugation."""
    axes = range(x.ndim - kernel.ndim, x.ndim) if axes is None else axes
    margins = [(0, 0)] * x.ndim
    for axis, n in zip(axes, kernel.shape, strict=True):
        margins[axis] = {"full": (n - 1, n - 1), "same": (n // 2, (n - 1) // 2), "valid": (0, 0)}[
            mode
        ]
    fill = {"constant_values": fill_value} if boundary == "constant" else {}
    extended = np.pad(x, margins, BOUNDARIES[boundary], **fill)
    windows = np.lib.stride_tricks.sliding_window_view(extended, kernel.shape, tuple(axes))
    letters = "abcdefgh"[: kernel.ndim]
    return np.einsum(f"...{letters},{letters}->...", windows, kernel)


def random_geometry(rng, largest=12):
    """The shapes of the data and the filter, and the options."""
    rank = rng.integers(1, 5)
    shape = tuple(int(n) for n in rng.integers(1, largest + 1, rank))
    axes = tuple(int(a) for a in rng.permutation(rank)[: rng.integers(1, min(rank, 3) + 1)])
    mode, boundary = str(rng.choice(MODES)), str(rng.choice(list(BOUNDARIES)))
    longest = [shape[a] if mode == "valid" else max(4, 24 // len(axes) ** 2) for a in axes]
    taps = tuple(int(rng.integers(1, n + 1)) for n in longest)
    return (
        shape,
        taps,
        {"mode": mode, "axes": axes, "boundary": boundary, "fill_value": int(rng.integers(3))},
    )
