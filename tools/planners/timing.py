"""Times tilings on the present GPU. Many processes compile, and one at a time uses the GPU."""

import dataclasses
import functools
import itertools
import multiprocessing
import os
import random
import re
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic.gpu import profiler

from pallas_kernels import team
from tools.planners.planners import PLANNERS, Array, Constants, Planner
from tools.planners.store import Case, Timings

ITERATIONS = 7
DOUBT = 0.6  # The spread of the logarithms of the factors by which constants are disturbed.

_gpu_lock: Any = None


class Job(NamedTuple):
    planner: str
    place: int  # Of the case, among its planner's.
    case: Case
    constants: Sequence[Constants]  # The choice of each is timed.
    total: int  # Other tilings are timed until the case has this many.


def _disturbed(constants: Constants, rng: random.Random) -> Constants:
    values = dataclasses.astuple(constants)
    return type(constants)(*(value * rng.lognormvariate(0, DOUBT) for value in values))


def untimed(planner: Planner, job: Job, device: team.Device) -> list[Any]:
    """The choices, and then mostly what other constants would choose, since a fit might."""
    case, rng = job.case, random.Random(job.case.source + str(len(job.case.us)))
    choices = (planner.ranked(case.problem, device, c)[0] for c in job.constants)
    picked = dict.fromkeys([*case.us, *choices])
    for turn in range(job.total - len(picked)):
        ranked = planner.ranked(case.problem, device, _disturbed(job.constants[-1], rng))
        if others := [tiling for tiling in ranked if tiling not in picked]:
            place = int(len(others) ** rng.random()) - 1 if turn % 3 == 2 else 0
            picked[others[place]] = None
    return list(picked)[len(case.us) :]


def _noise(operands: Sequence[Array], seed: jax.Array) -> list[jax.Array]:
    """Real data, since products of zeros draw less power and can run faster."""

    def normal(key: jax.Array, x: Array) -> jax.Array:
        dtype = x.dtype if jnp.issubdtype(x.dtype, np.inexact) else np.float32
        return jax.random.normal(key, (x.size,), dtype).astype(x.dtype).reshape(x.shape)

    return list(map(normal, jax.random.split(jax.random.key(seed), len(operands)), operands))


def compiled(
    planner: Planner, tilings: Sequence[Any], device: team.Device, **placement: Any
) -> list[tuple[Any, Any]]:
    """For each tiling, a program that makes its operands and one that runs it."""

    def compile_(f: Any, operands: Sequence[Array]) -> Any:
        placed = [Array(x.shape, x.dtype, **placement) for x in operands]
        return jax.jit(f).lower(*placed).compile()

    @functools.cache
    def maker(*operands: Array) -> Any:
        return compile_(functools.partial(_noise, operands), [Array((), np.int32)])

    with team.kernel_settings():
        programs = [planner.program(tiling, team.Target(device)) for tiling in tilings]
        return [(maker(*program.operands), compile_(*program)) for program in programs]


def _microseconds(programs: Sequence[tuple[Any, Any]]) -> Iterator[float]:
    """The median, over some calls, of the summed time of a call's kernels."""
    operands = functools.cache(lambda maker: maker(np.int32(0)))
    for maker, program in programs:
        timed = profiler.Cupti(finalize=False).measure(program, iterations=ITERATIONS)
        yield 1000 * statistics.median(timed(*operands(maker))[1])


def _run(job: Job) -> tuple[Job, dict[Any, float]]:
    planner, device = PLANNERS[job.planner], team.supported_or_assumed(team.present_device())
    if not (tilings := untimed(planner, job, device)):
        return job, {}
    # Two runs, or two cards of one kind, differ by as much as good tilings do. So a case's first
    # tiling is timed again with any later ones, whose times are scaled to match.
    anchors = list(job.case.us)[:1]
    try:
        programs = compiled(planner, anchors + tilings, device)
        with _gpu_lock, team.kernel_settings():
            times = list(_microseconds(programs))
    except Exception as error:  # The other cases are still worth the GPU's time.
        print(f"{job.planner}, {job.case.source}: failed with {error!r:.300}", flush=True)
        return job, {}
    scale = job.case.us[anchors[0]] / times.pop(0) if anchors else 1
    return job, {tiling: scale * us for tiling, us in zip(tilings, times, strict=True)}


def _start_worker(lock: Any) -> None:
    global _gpu_lock
    _gpu_lock = lock


def _jobs(
    all_timings: Sequence[Timings], others: Mapping[str, Constants], count: int, pattern: str
) -> list[Job]:
    """The planners take turns, so that a run that is cut short serves them all."""

    def jobs(timings: Timings) -> Iterator[Job]:
        name = timings.planner.name
        constants = [timings.planner.constants, *([others[name]] if name in others else [])]
        for place, case in enumerate(timings.cases):
            if re.search(pattern, case.source):
                yield Job(name, place, case, constants, count)

    return [job for turn in itertools.zip_longest(*map(jobs, all_timings)) for job in turn if job]


def _claim(timings: Timings, device: team.Device | None, folder: Path) -> None:
    if not device or not device.supported:
        raise SystemExit("Timing needs an NVIDIA GPU that the kernels support.")
    if timings.jax_version is None:
        timings.device, timings.jax_version = device, jax.__version__
    if (timings.device, timings.jax_version) != (device, jax.__version__):
        raise SystemExit(
            f"{folder} has timings of {timings.device.name} with JAX {timings.jax_version}, and "
            f"this is {device.name} with JAX {jax.__version__}; give --timings another folder."
        )


def time_all(
    all_timings: Sequence[Timings],
    folder: Path,
    others: Mapping[str, Constants],
    count: int,
    pattern: str,
    seconds: float,
) -> None:
    """Saves after each case, and stops when the time is up. Another run goes on from there."""
    deadline, by_name = time.monotonic() + seconds, {t.planner.name: t for t in all_timings}
    # The processes share the GPU's memory, so each must return what it has used.
    os.environ.update(XLA_PYTHON_CLIENT_PREALLOCATE="false", XLA_PYTHON_CLIENT_ALLOCATOR="platform")
    context, jobs = multiprocessing.get_context("spawn"), _jobs(all_timings, others, count, pattern)
    with context.Pool(len(os.sched_getaffinity(0)), _start_worker, [context.Lock()]) as pool:
        device = pool.apply(team.present_device)
        for timings in all_timings:
            _claim(timings, device, folder)
        results, done, added = pool.imap_unordered(_run, jobs), 0, 0
        while done < len(jobs):
            try:
                job, us = results.next(max(deadline - time.monotonic(), 0))
            except multiprocessing.TimeoutError:
                break
            done, added = done + 1, added + len(us)
            if us:
                by_name[job.planner].cases[job.place].us.update(us)
                by_name[job.planner].save(folder)
    print(f"Timed {added} tilings, and finished {done} of {len(jobs)} problems.")
