"""The functions that fit a thread, but that "auto" leaves to `jax.vmap`.

Both routes get a rough time in µs, with figures from an H100. XLA's is kept low, so that a doubtful
case goes to it. XLA spreads a sample over many threads, which pays on a short batch. It also joins
a simple function to its neighbours, where a kernel of ours costs a trip through memory.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
from jax.extend.core import jaxprs_in_params

from jaxgpuops._core import wide
from jaxgpuops.fusion import fit, jaxprs, reference
from jaxgpuops.fusion.sample import SampleFunction
from pallas_kernels import team
from pallas_kernels.fusion import demand, plan
from pallas_kernels.fusion.problem import Problem

LAUNCH = 1.1
BYTES_PER_US = 3e6
INSTRUCTIONS_PER_US = 250_000  # In one SM.
TABLE_LAUNCHES, TABLE_TERMS_PER_US = 14, 50_000  # Of `table_sums`, beyond XLA's own scatter.

# The share of a kernel that a primitive costs XLA, which can fuse only some of them.
_PARTLY_FUSED = (
    "reduce_",
    "arg",
    "cum",
    "concatenate",
    "stack",
    "pad",
    "scatter",
    "dynamic_update",
)
SHARE_OF_A_KERNEL = 0.4
# A library's call takes a few kernels, and then about this long for each row of its matrices.
_US_PER_ROW = {
    "cholesky": 0.3,
    "triangular_solve": 0.3,
    "lu": 1,
    "qr": 2,
    "geqrf": 1,
    "eigh": 4,
    "jaxgpuops_eigh": 1,
    "svd": 10,
}


class _Work(NamedTuple):
    """What XLA may be unable to fuse."""

    kernels: float = 0
    us: float = 0  # Besides the launches.
    barriers: int = 0  # The steps that surely stand alone.


def _bytes(variables: Any) -> int:
    return sum(v.aval.size * v.aval.dtype.itemsize for v in variables)


def _total(bodies: Any) -> _Work:
    parts = [_work_of(equation) for jaxpr in bodies for equation in jaxpr.eqns]
    return _Work(*map(sum, zip(*parts, strict=True)))


def _work_of(equation: Any) -> _Work:
    name, params = equation.primitive.name, equation.params
    read, written = (_bytes(vs) / BYTES_PER_US for vs in (equation.invars, equation.outvars))
    if name in _US_PER_ROW:
        return _Work(5, equation.invars[0].aval.shape[-1] * _US_PER_ROW[name] + 8 * read, 1)
    if name == "sort":
        return _Work(1, 20 * read, 1)
    if name == "dot_general":
        return _product(equation, read + written)
    if name.startswith(_PARTLY_FUSED):
        return _Work(SHARE_OF_A_KERNEL, 2 * SHARE_OF_A_KERNEL * written)
    if name == "custom_linear_solve":
        return _total([params["jaxprs"].solve])
    if name.startswith("jaxgpuops_"):  # A kernel, or a derivative's several passes.
        return _Work(3, 2 * (read + written), 1)
    inner = _total(jaxprs_in_params(params))
    if name in ("while", "scan"):
        turns = params.get("length", demand.ASSUMED_TURNS) // max(params.get("unroll", 1), 1)
        state = 2 * written if name == "while" else _state_of_scan(equation)
        return _Work(turns * (inner.kernels + 2), turns * (inner.us + state), 1)
    return inner


def _state_of_scan(equation: Any) -> float:
    return _bytes(equation.params["jaxpr"].outvars) * 2 / BYTES_PER_US


def _product(equation: Any, traffic: float) -> _Work:
    """A product with a vector is a fused sum. cuBLAS takes the others, and is slow on thin ones."""
    (summed, _), (batch, _) = equation.params["dimension_numbers"]
    a, b = (v.aval for v in equation.invars)
    if not summed:
        return _Work()
    if len(summed) + len(batch) in (a.ndim, b.ndim):
        return _Work(SHARE_OF_A_KERNEL, SHARE_OF_A_KERNEL * traffic)
    terms = math.prod(a.shape[axis] for axis in summed)
    if batch:
        return _Work(1, traffic * (3 if terms > 8 else 1.15), 1)
    longest = max(*a.shape, *b.shape, terms)
    return _Work(1, max(traffic, longest / 25_000), 1)


def _kernel_us(device: team.Device, problem: Problem, memory: float, arithmetic: float) -> float:
    needs, chosen = problem.demand, plan.choose(problem)
    # A thread waits for each instruction to arrive, and a large sample's loads waste their lines.
    own = [x for x in problem.operands if x.batch == problem.batch and not x.batch_last]
    sample_bytes = min(sum(x.size * x.dtype.itemsize for x in own), 4 * needs.instructions)
    one_thread = needs.instructions / 600 + needs.executed / 4000 + sample_bytes / 800
    starting_teams = chosen.policy.league_size / (10 * device.sm_count)
    spilling = max(needs.registers / demand.REGISTERS, 1)
    busy = max(memory * max(0.8 + sample_bytes / 700, 1), arithmetic) * spilling
    sums = sum(map(problem.is_sum, problem.results)) * (chosen.rows > 1)
    return LAUNCH * (1 + 1.5 * sums) + math.hypot(one_thread, max(busy, starting_teams))


def why_slower(
    device: team.Device, *operands: Any, function: SampleFunction, table_terms: int = 0
) -> str | None:
    """`table_terms` of the results then go into a table, where only XLA may add in any order."""
    if isinstance(problem := fit.problem_of(operands, function), str):
        return problem
    with jaxprs.sample_settings(), wide.enabled_for(*(x.dtype for x in operands)):
        plain = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands]
        whole = jax.make_jaxpr(functools.partial(reference.by_vmap, function=function))(*plain)
    unfused = _total([whole.jaxpr])
    if unfused.kernels < 1:
        return f"XLA makes one kernel of {problem.name} too, and can fuse it with its neighbours"
    memory = sum(x.bytes for x in (*problem.operands, *problem.results)) / BYTES_PER_US
    executed = problem.demand.executed * problem.samples
    arithmetic = executed / (INSTRUCTIONS_PER_US * device.sm_count)
    xla_us = LAUNCH * unfused.kernels + max(unfused.us + arithmetic, memory)
    lost_fusion = 0 if unfused.barriers else LAUNCH + memory
    table_us = table_terms and TABLE_LAUNCHES * LAUNCH + table_terms / TABLE_TERMS_PER_US
    if _kernel_us(device, problem, memory, arithmetic) + lost_fusion + table_us > xla_us:
        return f"XLA is expected to be faster on {problem.samples} samples of {problem.name}"
    return None
