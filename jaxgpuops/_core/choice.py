"""Decides between an operation's kernel and its reference. Lowering and `explain` both ask here."""

import contextvars
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Literal, get_args

from jaxgpuops._core.arguments import check_choice
from pallas_kernels import team

Implementation = Literal["auto", "pallas", "interpret", "reference"]


# The GPU that `explain` was asked about, while it traces.
explained_device = contextvars.ContextVar[team.Device | None]("explained_device", default=None)


def check_implementation(implementation: Any) -> None:
    check_choice("implementation", implementation, get_args(Implementation))


@dataclasses.dataclass(frozen=True)
class Setting:
    """Where a program will run."""

    platform: str
    device: team.Device | None  # The NVIDIA GPU, if one is present.
    exporting: bool = False
    partitioned: bool = False  # Whether the compiler will divide it among several devices.
    calls_back: bool = True  # Whether it may call Python while it runs.

    def target(self, interpret: bool) -> team.Target:
        device = team.supported_or_assumed(self.device)
        return team.Target(device, interpret, self.exporting, self.calls_back)


def choose(
    name: str,
    implementation: Implementation,
    setting: Setting,
    arrays: Sequence[Any],
    unsupported: Callable[[], str | None],
) -> team.Target | str:
    """The kernel's target, or why to use the reference. `arrays` are operands and results."""
    if implementation == "reference":
        return 'implementation="reference"'
    if not all(isinstance(size, int) for array in arrays for size in array.shape):
        obstacle: str | None = "the kernel needs fixed sizes, not symbolic ones"
    elif any(array.size == 0 for array in arrays):
        return "an array is empty, so there is nothing to launch"
    else:
        obstacle = unsupported()

    device = setting.device
    if implementation != "interpret" and not obstacle:
        if setting.platform != "cuda":
            obstacle = f"the kernel needs an NVIDIA GPU, and this runs on {setting.platform}"
        elif device:
            obstacle = device.why_unsupported

    if obstacle and implementation == "auto":
        return obstacle
    if obstacle:
        raise ValueError(
            f'{name} can\'t use implementation="{implementation}": {obstacle}. '
            'Use implementation="auto".'
        )
    if implementation == "auto":
        if setting.exporting:
            return "an exported program must run on any GPU"
        if device is None:
            return "no NVIDIA GPU is present"
        if setting.partitioned:
            return "without Shardy, only the reference can be divided among devices"
    return setting.target(interpret=implementation == "interpret")
