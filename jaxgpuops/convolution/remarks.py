"""Has `explain` say what a layer does besides its sums, and what XLA does around it."""

import dataclasses

from jaxgpuops._core.operation import Lax, Route
from pallas_kernels.activation import Activation


def _joined(*clauses: str) -> str:
    return "; ".join(filter(None, clauses))


def with_remarks(route: Route, activation: Activation | None, *remarks: str) -> Route:
    remark = _joined(f"it applies {activation.name}" if activation else "", *remarks)
    if isinstance(route, Lax):
        return dataclasses.replace(route, reason=_joined(route.reason, remark))
    return dataclasses.replace(route, remark=remark)
