"""The functions that fit a thread, but that "auto" leaves to `jax.vmap`."""

from typing import Any

from pallas_kernels import team
from pallas_kernels.fusion.problem import Problem


def why_slower(device: team.Device, problem: Problem, jaxpr: Any) -> str | None:
    return None
