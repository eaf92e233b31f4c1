"""What a GPU allows a launch and how fast it is, for the card in this machine or a named one."""

import dataclasses

from pallas_kernels import compat

KIB = 1024
WARP_SIZE = 32
SECTOR_BYTES = 32  # Memory is written in these. Writing part of one costs a read as well.


@dataclasses.dataclass(frozen=True)
class Device:
    name: str
    capability: tuple[int, int]
    sm_count: int

    max_team_size = 1024
    max_grid_size = 2**31 - 1
    registers_per_sm = 65536

    # What the planners' models know of speed. These are the H200's figures, and serve for all GPUs.
    # Times are in cycles of an SM, and rates are for each SM.
    cycles_per_us = 1980
    launch_cycles = 4000
    schedulers = 4  # Each issues one warp's instruction in a cycle.
    banks = 32  # Of shared memory, each four bytes wide.
    line_bytes = 128  # Of L1 and L2.
    l2_bytes = 50_000_000
    l2_bytes_per_cycle = 64
    l2_latency = 340
    memory_bytes_per_cycle = 18.4  # The data sheet's 4.8 TB/s. No kernel reaches it.
    memory_latency = 825

    @property
    def supported(self) -> bool:
        return self.why_unsupported is None

    @property
    def why_unsupported(self) -> str | None:
        gpu = f"{self.name} ({self.architecture})"
        if self.capability < min(_PER_SM):
            return f"{gpu} is too old for the kernels, which need sm_80 or later"
        if self.capability not in _PER_SM:
            return f"{gpu} has an architecture that this version of jaxgpuops doesn't know"
        if self.capability < compat.OLDEST_CAPABILITY:
            return f"the kernels for {gpu} need JAX 0.11 or later"
        return None

    @property
    def architecture(self) -> str:
        return "sm_{}{}".format(*self.capability)

    @property
    def shared_bytes_per_sm(self) -> int:
        return _PER_SM[self.capability][0] * KIB

    @property
    def threads_per_sm(self) -> int:
        return _PER_SM[self.capability][1]

    @property
    def max_shared_bytes(self) -> int:
        """For one team. The driver keeps 1 KiB, and Mosaic's one static byte costs another."""
        return self.shared_bytes_per_sm - 2 * KIB

    def clusters_at_once(self, size: int, teams_per_sm: int) -> int:
        """Roughly. A cluster lies within a group of about 16 SMs, and a few take only pairs."""
        if size <= 2:
            return self.sm_count * teams_per_sm // size
        groups, spare = divmod(max(self.sm_count - 12, 16), 16)
        return groups * (16 * teams_per_sm // size) + spare * teams_per_sm // size


# Compute capability: (KiB of shared memory, resident threads), as in NVIDIA's `cuda::arch_traits`.
_PER_SM = {
    (8, 0): (164, 2048),
    (8, 6): (100, 1536),
    (8, 7): (164, 1536),
    (8, 9): (100, 1536),
    (9, 0): (228, 2048),
    (10, 0): (228, 2048),
    (10, 3): (228, 2048),
    (11, 0): (228, 1536),
    (12, 0): (100, 1536),
    (12, 1): (100, 1536),
}

NAMED_DEVICES = {
    device.name: device
    for device in (
        Device("A100", (8, 0), 108),
        Device("A10", (8, 6), 72),
        Device("AGX Orin", (8, 7), 16),
        Device("L4", (8, 9), 58),
        Device("RTX 4090", (8, 9), 128),
        Device("H100", (9, 0), 132),
        Device("H200", (9, 0), 132),
        Device("B200", (10, 0), 148),
        Device("B300", (10, 3), 148),
        Device("AGX Thor", (11, 0), 20),
        Device("RTX 5090", (12, 0), 170),
        Device("GB10", (12, 1), 48),
    )
}

# With no GPU present Mosaic lowers for sm_90, so plans must suit that too.
ASSUMED_DEVICE = NAMED_DEVICES["H100"]


def overlapped(*cycles: float, sharpness: float) -> float:
    """The time of units that work side by side: the longest, and more where others are close."""
    return sum([each**sharpness for each in cycles]) ** (1 / sharpness)


def named_device(name: str) -> Device:
    for device in NAMED_DEVICES.values():
        if isinstance(name, str) and name.upper() == device.name.upper():
            return device
    raise ValueError(f"device={name!r} is not known; use one of {', '.join(NAMED_DEVICES)}.")


def present_device() -> Device | None:
    """JAX's default device if it is an NVIDIA GPU: the one that Mosaic generates code for."""
    device = compat.default_device()
    if device.platform != "gpu" or "cuda" not in device.client.platform_version.lower():
        return None
    major, minor = map(int, device.compute_capability.split("."))
    return Device(device.device_kind, (major, minor), device.core_count)


def supported_or_assumed(device: Device | None) -> Device:
    return device if device and device.supported else ASSUMED_DEVICE


def as_device(device: str | Device | None) -> Device:
    """The one to plan for. By default that is the present one, if it can run kernels."""
    if device is None:
        return supported_or_assumed(present_device())
    return device if isinstance(device, Device) else named_device(device)
