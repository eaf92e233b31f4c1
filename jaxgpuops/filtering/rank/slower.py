"""The rank filters that "auto" leaves to the reference."""

from pallas_kernels.filtering.rank.plan import Plan


def why_slower(plan: Plan) -> str | None:
    if any(launch.name == "box" and launch.tiling.level for launch in plan.launches):
        return "the box exceeds shared memory, and the reference needs only a few passes"
    return None
