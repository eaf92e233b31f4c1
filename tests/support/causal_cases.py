"""Random causal convolutions, and their values and gradients by a loop over the documents."""

import dataclasses
import functools
import itertools

import jax
import numpy as np

import jaxgpuops as jgo
from tests.support.conv_oracle import widen
from tests.support.helpers import whole_numbers


def bent(z):
    """Exact on whole numbers, and so are its slopes. It is not zero at zero."""
    return jax.nn.relu(z) * z + 1


def bent_by_numpy(z):
    return np.maximum(z, 0) * z + 1, 2 * np.maximum(z, 0)


@dataclasses.dataclass
class Case:
    numbers: dict  # "x", "w", and perhaps "bias" and "state".
    masks: dict
    dilation: int
    activated: bool
    cotangents: tuple  # Of y and of the next state.

    def passes(self, numbers, masks, cotangents, **how):
        """y, the next state, and the gradients by name."""
        how |= {"dilation": self.dilation, "activation": bent if self.activated else None}
        f = functools.partial(jgo.causal_conv, **masks, **how, return_state=True)
        results, transpose = jax.vjp(lambda numbers: f(**numbers), numbers)
        return *results, *transpose(cotangents)

    def _documents(self, row, reach):
        """Slices of the state and x joined. What is not in one is never read."""
        size = self.numbers["x"].shape[1]
        length = (
            int(np.clip(self.masks["lengths"][row], 0, size)) if "lengths" in self.masks else size
        )
        ids = (
            self.masks["segment_ids"][row, :length].tolist()
            if "segment_ids" in self.masks
            else [0] * length
        )
        before = (
            int(self.masks["state_segment_ids"][row])
            if "state_segment_ids" in self.masks
            else [*ids, 0][0]
        )
        sizes = [len(list(run)) for _, run in itertools.groupby([before] * reach + ids)]
        ends = [0, *itertools.accumulate(sizes)]
        return list(itertools.starmap(slice, itertools.pairwise(ends)))

    def expected(self):
        x, w = widen(self.numbers["x"]), widen(self.numbers["w"])[..., 0]
        (rows, _, channels), shifts = x.shape, self.dilation * np.arange(w.shape[1])
        reach, bias = shifts[-1], widen(self.numbers.get("bias", np.zeros(channels)))
        margin = np.zeros((rows, reach, channels), x.dtype)
        data = np.concatenate([widen(self.numbers.get("state", margin)), x], 1)
        g, g_state = (
            np.concatenate([margin, widen(self.cotangents[0])], 1),
            widen(self.cotangents[1]),
        )
        y, state, back = np.zeros_like(data), np.zeros_like(margin), np.zeros_like(data)
        dw, dbias = np.zeros_like(w), np.zeros_like(bias, data.dtype)
        for row in range(rows):
            documents = self._documents(row, reach)
            for part in documents:
                for t in range(max(part.start, reach), part.stop):
                    taps = np.flatnonzero(t - reach + shifts >= part.start)
                    places = t - reach + shifts[taps]
                    z, slope = (data[row, places] * w.T[taps]).sum(0) + bias, 1
                    y[row, t], slope = bent_by_numpy(z) if self.activated else (z, 1)
                    dz = g[row, t] * slope
                    back[row, places] += dz * w.T[taps]
                    dw.T[taps] += dz * data[row, places]
                    dbias += dz
            for last in documents[-1:]:
                if count := min(last.stop - last.start, reach):
                    state[row, -count:] = data[row, last][-count:]
                    back[row, last][-count:] += g_state[row, -count:]
        gradients = {
            "x": back[:, reach:],
            "state": back[:, :reach],
            "w": dw[..., None],
            "bias": dbias,
        }
        return y[:, reach:], state, {name: gradients[name] for name in self.numbers}


def random_case(rng, taps=None, dtype="float32", length=None):
    """On whole numbers. What lies past the lengths is NaN, in the cotangent too."""

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    taps, dilation = taps or pick(1, 2, 3, 4, 4, 7, 16, 32, 33, 48, 70), pick(1, 1, 1, 2, 5)
    rows, channels, reach = pick(1, 2, 3), pick(1, 2, 3, 4, 8, 12), (taps - 1) * dilation
    length = length or pick(1, 2, 5, 16, 37, 64, 150)
    shapes = {"x": (rows, length, channels), "w": (channels, taps, 1)}
    optional = {"bias": (channels,), "state": (rows, reach, channels)}
    shapes |= {name: shape for name, shape in optional.items() if rng.random() < 0.7}
    numbers = {name: whole_numbers(rng, shape, dtype) for name, shape in shapes.items()}
    cotangents = tuple(whole_numbers(rng, s, dtype) for s in (shapes["x"], optional["state"]))
    masks = {}
    if rng.random() < 0.7:  # Ids recur, so that only their changes tell the segments apart.
        changes = rng.random((rows, length)) < pick(0.02, 0.2, 0.7)
        masks["segment_ids"] = (changes.cumsum(1) % 2 + 7).astype(pick("int32", "uint8"))
        if rng.random() < 0.6:
            masks["state_segment_ids"] = rng.integers(7, 9, rows).astype("int32")
    if rng.random() < 0.6:
        masks["lengths"] = rng.integers(-1, length + 3, rows).astype(pick("int32", "int16"))
        is_past = np.arange(length) >= masks["lengths"][:, None]
        numbers["x"][is_past] = cotangents[0][is_past] = np.nan
    return Case(numbers, masks, dilation, bool(rng.random() < 0.6), cotangents)
