"""Finds the user's own line for the equation in hand, so that a refusal can name it."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.core import jaxprs_in_params

_COMPILER = Path(__file__).parent
_LIBRARIES = tuple(
    f"{folder}{os.sep}"
    for folder in (
        Path(jax.__file__).parent,
        _COMPILER.parents[1],
        _COMPILER.parents[2] / "jaxgpuops",
    )
)


class Unsupported(TypeError):
    """A thread can't run the function."""


def _holds_users_code(equation: Any) -> bool:
    """JAX caches a library's function with the lines of its first caller, so those mislead."""
    if equation.primitive.name in ("while", "cond", "scan", "member"):
        return True
    inner = next(jaxprs_in_params(equation.params), None)
    file = (inner.debug_info.func_src_info or "").partition(" at ")[2] if inner else ""
    return bool(file) and not file.startswith(_LIBRARIES)


def _users_line(source: Any) -> str:
    lines = source_info_util.summarize(source, 64).splitlines() or [""]
    return next((line for line in reversed(lines) if not line.startswith(_LIBRARIES)), lines[-1])


def _is_users(equation: Any) -> bool:
    line = source_info_util.summarize(equation.source_info)
    return bool(line) and not line.startswith(str(_COMPILER))


class Blame:
    def __init__(self, subject: str) -> None:
        self._subject = subject
        self._equation: Any = None
        self._looks_deeper = True

    @property
    def source(self) -> Any:
        return self._equation and self._equation.source_info

    @contextlib.contextmanager
    def within(self, equation: Any) -> Iterator[None]:
        outer = self._equation, self._looks_deeper
        if self._looks_deeper:
            if self._equation is None or _is_users(equation):
                self._equation = equation
            self._looks_deeper = _holds_users_code(equation)
        try:
            yield
        finally:
            self._equation, self._looks_deeper = outer

    def refusal(self, problem: str, mend: str) -> Unsupported:
        if self._equation is None:
            return Unsupported(f"{self._subject} uses {problem}; {mend}.")
        params, name = self._equation.params, self._equation.primitive.name
        name = name.removeprefix("jaxgpuops_")
        if "call_jaxpr" in params:
            name = next(jaxprs_in_params(params)).debug_info.func_name
        line = _users_line(self.source)  # There is none if the body is a library's function.
        return Unsupported(
            f"{self._subject} can't run `{params.get('name', name)}`"
            f"{line and f' at {line}'}: it uses {problem}; {mend}."
        )
