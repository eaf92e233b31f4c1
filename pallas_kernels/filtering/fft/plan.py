"""Chooses the kernel and the tiling for a correlation by transforms. Nothing is run or timed."""

import dataclasses
import functools
import heapq
from collections.abc import Hashable
from typing import Any

import jax

from pallas_kernels import team
from pallas_kernels.filtering.fft import candidates, cost, cross_spectra, overlap_save
from pallas_kernels.filtering.fft.tiling import Tiling
from pallas_kernels.filtering.problem import Problem

FINALISTS = 24


@dataclasses.dataclass(frozen=True)
class Plan:
    tiling: Tiling
    reason: str

    @property
    def kernel(self) -> str:
        return "cross_fft" if self.tiling.crosses else "fused_fft"

    def __str__(self) -> str:
        return str(self.tiling)


def ranked(
    problem: Problem, zero_fill: bool, device: team.Device, c: cost.Constants = cost.FITTED
) -> list[Tiling]:
    """The finalists, best first. There are none if the filter fits no tile."""
    tilings = candidates.fitting(problem, zero_fill, device)
    return heapq.nsmallest(FINALISTS, tilings, key=lambda tiling: cost.cycles(tiling, device, c))


@functools.lru_cache(maxsize=256)
def best(problem: Problem, zero_fill: bool, device: team.Device) -> Tiling | None:
    return next(iter(ranked(problem, zero_fill, device)), None)


@functools.lru_cache(maxsize=256)
def best_with_spectra(
    problem: Problem, zero_fill: bool, device: team.Device, layout: Hashable = None
) -> Tiling | None:
    """Where the filter's spectra cost nothing: in any layout, or only in the one given."""
    tilings = (
        tiling
        for tiling in candidates.fitting(problem, zero_fill, device)
        if not tiling.crosses and layout in (None, tiling.spectrum_layout)
    )
    return min(tilings, key=lambda t: cost.cycles(t, device, has_spectra=True), default=None)


def correlate(
    tiling: Tiling, target: team.Target, data: jax.Array, filter: jax.Array, fill: Any
) -> jax.Array:
    if tiling.crosses:
        return cross_spectra.correlate(tiling, target, data, filter, fill)
    spectra = overlap_save.spectra_of(tiling, target, filter)
    return overlap_save.correlate(tiling, target, data, spectra, fill)
