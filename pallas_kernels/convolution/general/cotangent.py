"""The cotangent as a filter's gradient reads it: times an activation's slopes, if there are any."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from pallas_kernels.activation import times_slopes
from pallas_kernels.convolution.general.boxes import Array, Span, bias_places, own_channels
from pallas_kernels.convolution.general.problem import Problem
from pallas_kernels.team import Buffer, Value


class Cotangent(NamedTuple):
    """With slopes, the kernel must also `keep` each product once.

    That adds it to the bias's gradient, and stores it for the gradient in the data if wanted.
    """

    values: Array
    slopes: Array | None = None
    products: Array | None = None
    bias: Array | None = None

    @classmethod
    def among(cls, values: Array, problem: Problem, buffers: Mapping[str, Buffer]) -> "Cotangent":
        sums = problem.channel_sums(values.operand)
        operands = {"slopes": values.operand, "products": values.operand, "bias": sums}
        others = {
            name: values._replace(buffer=buffers[name], operand=operand)
            for name, operand in operands.items()
            if name in buffers
        }
        return cls(values, **others)

    def at(self, start: Value) -> "Cotangent":
        slopes, products = (each and each.at(start) for each in (self.slopes, self.products))
        return Cotangent(self.values.at(start), slopes, products, self.bias)

    def read(self, spans: Sequence[Span], dtype: np.dtype) -> Value:
        values = self.values.read(spans, dtype)
        return times_slopes(values, self.slopes.read(spans, dtype)) if self.slopes else values

    def no_bias_sums(self, spans: Sequence[Span]) -> Value:
        if not self.bias:
            return None
        count = math.prod(len(span.offsets) for span in own_channels(self.bias.operand, spans))
        return self.bias.member.zeros(count, self.bias.operand.dtype)

    def keep(
        self, spans: Sequence[Span], products: Value, bias_sums: Value, wanted: Value = None
    ) -> Value:
        """Returns the bias's new sums."""
        if not self.bias:
            return None
        if self.products:
            self.products.write(spans, products, wanted)
        member, places = (
            self.bias.member,
            bias_places(self.bias.operand, self.values.operand, spans),
        )
        terms = np.stack([places, np.arange(len(places)), 0 * places], 1)
        return member.add_products(
            bias_sums, products, member.constants([1], products.dtype), terms
        )

    def write_bias_sums(
        self, spans: Sequence[Span], split: Value, bias_sums: Value, wanted: Value = None
    ) -> None:
        if self.bias:
            own = own_channels(self.bias.operand, spans)
            self.bias.at(split * self.bias.operand.size).write(own, bias_sums, wanted)
