"""What the benchmark finds for one row."""

import dataclasses
from collections.abc import Mapping


@dataclasses.dataclass(frozen=True)
class Result:
    """The fields are the keys of a row in a stored run."""

    name: str
    family: str
    shape: tuple[int, ...]  # Of the first operand.
    ms: float
    peer: str  # The fastest.
    peer_ms: float
    peers_ms: Mapping[str, float]  # Every peer, the slower ones too.
    speedup: float
    roofline_ms: float
    error: float
    most_error: float
    wrong: bool
    first_call_s: float
    temporary_bytes: int
    eager: bool  # Whether the times are the host's, and not the GPU's.
