"""Has `explain` say what a layer does besides its sums, and what XLA does around it."""

import dataclasses
from typing import Any

from jaxgpuops._core.operation import Launch, Lax, Route
from pallas_kernels.activation import Activation


@dataclasses.dataclass(frozen=True)
class RemarkedPlan:
    chosen: Any
    reason: str

    @property
    def kernel(self) -> str:
        return self.chosen.kernel

    def __str__(self) -> str:
        return str(self.chosen)


def with_remarks(route: Route, activation: Activation | None, *remarks: str) -> Route:
    def added_to(reason: str) -> str:
        applied = f"it applies {activation.name}" if activation else ""
        return "; ".join(filter(None, (reason, applied, *remarks)))

    if isinstance(route, Lax):
        return dataclasses.replace(route, reason=added_to(route.reason))
    return Launch(RemarkedPlan(route.plan, added_to(route.plan.reason)), route.target)
