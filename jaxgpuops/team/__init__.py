"""Write your own GPU kernel: a league of teams of threads, each running a body written in jnp."""

from jaxgpuops.team.api import parallel_for, parallel_reduce
from jaxgpuops.team.member import Member
from jaxgpuops.team.reducers import Max, Min, Reducer, Sum
from jaxgpuops.team.refs import Ref
from pallas_kernels.team import AUTO, Scratch, TeamPolicy

__all__ = [
    "AUTO",
    "Max",
    "Member",
    "Min",
    "Reducer",
    "Ref",
    "Scratch",
    "Sum",
    "TeamPolicy",
    "parallel_for",
    "parallel_reduce",
]
