"""Says where to find a function that one of our modules lacks and its namesake has."""

import importlib
from collections.abc import Callable
from typing import NoReturn


def namesakes_of(ours: str, *theirs: str) -> Callable[[str], NoReturn]:
    """A module's `__getattr__`. JAX itself needs SciPy, so that is always there to ask."""

    def missing(name: str) -> NoReturn:
        for module in () if name.startswith("_") else map(importlib.import_module, theirs):
            if name in getattr(module, "__all__", dir(module)):
                raise AttributeError(
                    f"{ours} has no {name!r}: it has only part of {module.__name__}, and the "
                    f"manual lists what is absent. Use {module.__name__}.{name} for this step."
                )
        raise AttributeError(f"module {ours!r} has no attribute {name!r}")

    return missing
