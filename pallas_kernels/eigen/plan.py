"""Chooses the launch for a batch of eigenproblems."""

import dataclasses

import numpy as np

from pallas_kernels import team

MAX_ORDER = 8  # A larger matrix and its vectors don't fit in one thread's registers.
TEAM_SIZE = 128


@dataclasses.dataclass(frozen=True)
class Plan:
    batch: int
    order: int
    dtype: np.dtype
    vectors: bool

    kernel = "lane_jacobi"
    reason = f"real and n <= {MAX_ORDER}, so a matrix fits in one thread's registers"

    @property
    def pitch(self) -> int:
        """Between matrices in shared memory. Odd, so that threads fall in different banks."""
        return self.order**2 | 1

    @property
    def policy(self) -> team.TeamPolicy:
        scratch = {"matrices": team.Scratch((TEAM_SIZE, self.pitch), self.dtype)}
        return team.TeamPolicy(
            team.ceil_div(self.batch, TEAM_SIZE), TEAM_SIZE, scratch if self.vectors else {}
        )

    def __str__(self) -> str:
        return f"{self.policy}, one {self.order}x{self.order} matrix a thread"


def unsupported(order: int, dtype: np.dtype) -> str | None:
    if team.is_complex(dtype):
        return f"a has dtype {dtype}, and the kernel takes real matrices"
    if order > MAX_ORDER:
        return (
            f"a is {order} x {order}, and the kernel takes matrices up to {MAX_ORDER} x {MAX_ORDER}"
        )
    return None
