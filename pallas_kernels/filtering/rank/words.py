"""How the data is held for `Member.extreme`.

Narrow values share a word, and one instruction then compares them all. They come from the same
place in different tiles, the *layers*, so that no shift of the window parts them.
"""

import dataclasses

import jax.numpy as jnp
import numpy as np

from pallas_kernels import team
from pallas_kernels.team import Member, Value

BOOL_LAYERS = 4  # More would fit, but each is more code for staging, which by then sets the time.
_PACKED, _HALF = np.dtype(np.uint32), np.dtype(np.uint16)


@dataclasses.dataclass(frozen=True)
class Words:
    dtype: np.dtype  # Of the data.
    element: np.dtype  # What it is compared as.
    layers: int = 1

    @classmethod
    def unpacked(cls, dtype: np.dtype) -> "Words":
        widened = np.float32 if jnp.issubdtype(dtype, np.floating) else np.int32
        return cls(dtype, dtype if dtype.itemsize >= 4 else np.dtype(widened))

    @classmethod
    def packed(cls, dtype: np.dtype, device: team.Device) -> "Words":
        """As tightly as the device allows."""
        if dtype == np.bool_:
            return cls(dtype, dtype, BOOL_LAYERS)
        is_integer = dtype.kind in "iu"
        if dtype.itemsize > 2 or (is_integer and device.capability < team.PACKS_INTEGERS_FROM):
            return cls.unpacked(dtype)
        return cls(dtype, np.dtype(f"{dtype.kind}2") if is_integer else dtype, 2)

    @property
    def word_type(self) -> np.dtype:
        return _PACKED if self.layers > 1 else self.element

    def encode(self, member: Member, x: Value, layer: int = 0) -> Value:
        """Words that hold only this layer."""
        x = member.compute("convert_element_type", self.element, x)
        if self.layers == 1:
            return x
        bits = x if self.dtype == np.bool_ else member.compute("bitcast_convert_type", _HALF, x)
        return member.compute("convert_element_type", _PACKED, bits) << self._shift(layer)

    def decode(self, member: Member, words: Value, layer: int = 0) -> Value:
        if self.dtype == np.bool_ and self.layers > 1:
            return words & (1 << self._shift(layer)) != 0
        if self.layers > 1:
            bits = member.compute("convert_element_type", _HALF, words >> self._shift(layer))
            words = member.compute("bitcast_convert_type", self.element, bits)
        return member.compute("convert_element_type", self.dtype, words)

    def add(self, member: Member, a: Value, b: Value) -> Value:
        """Of unpacked words. It rounds or wraps around as the data's type does."""
        return self.encode(member, self.decode(member, a + b))

    def _shift(self, layer: int) -> int:
        return layer * (1 if self.dtype == np.bool_ else 16)
