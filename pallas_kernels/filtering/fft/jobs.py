"""Launches the FFT kernels: one thread block on each SM, whose teams work through all the jobs."""

import dataclasses
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp

from pallas_kernels import team
from pallas_kernels.filtering.fft.tiling import Tiling
from pallas_kernels.team import Buffer, Member


def launch(
    job: Callable[..., None],
    policy: team.TeamPolicy,
    tiling: Tiling,
    target: team.Target,
    name: str,
    inputs: Mapping[str, jax.Array],
    out: jax.ShapeDtypeStruct,
) -> jax.Array:
    """Calls job(member, number, roots=, out=, **inputs) for each number in the policy's league.

    No barrier lies between jobs, so one warp's loads overlap another's arithmetic.
    """
    jobs = policy.league_size
    together = tiling.sharing(jobs, target.device)
    teams = min(jobs, together * target.device.sm_count)

    def body(member: Member, **buffers: Buffer) -> None:
        first = member.league_rank.astype(tiling.index_type)
        member.loop(first, jobs, teams, lambda number, _: job(member, number, **buffers), None)

    return team.launch(
        body,
        dataclasses.replace(policy, league_size=teams),
        target,
        name=name,
        inputs={**inputs, "roots": jnp.asarray(tiling.transform.roots)},
        outputs={"out": out},
        teams_per_block=together,
    )[0]
