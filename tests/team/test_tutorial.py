"""The tutorial's own code, on awkward sizes and against NumPy."""

import functools
import inspect
import re
import types

import numpy as np
import pytest
import scipy.special

from jaxgpuops import team
from tests.support.helpers import ROOT, random
from tests.support.team_runs import run

pytestmark = pytest.mark.races

PAGE = (ROOT / "docs/teams.md").read_text(encoding="utf-8")
KERNELS = {name: code for code, name in re.findall(r"\n(def (\w+)\(.*?)\n\n\n", PAGE, re.DOTALL)}


def call(name, *inputs, implementation, edit=lambda code: code):
    def f(*inputs, implementation):
        names = {}
        exec(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1] + edit(KERNELS[name]), names)
        names["team"] = chosen = types.SimpleNamespace(**dict(inspect.getmembers(team)))
        for launch in "parallel_for", "parallel_reduce":
            setattr(
                chosen,
                launch,
                functools.partial(getattr(team, launch), implementation=implementation),
            )
        return names[name](*inputs)

    return run(f, *inputs, implementation=implementation)


def test_there_are_three_kernels_of_under_25_lines():
    assert list(KERNELS) == ["softmax", "matvec", "argmin"]
    assert all(len(code.splitlines()) < 25 for code in KERNELS.values())


@pytest.mark.parametrize("shape", [(3, 1), (5, 1001)])
def test_softmax(shape, kernel_implementation, x64):
    x = 30 * random(np.random.default_rng(0), shape, np.float32)
    found = call("softmax", x, implementation=kernel_implementation)
    np.testing.assert_allclose(found, scipy.special.softmax(x.astype(np.float64), 1), 2e-5, 1e-30)


@pytest.mark.parametrize("shape", [(2, 3, 5), (3, 21, 300)])
def test_matvec(shape, kernel_implementation):
    a = random(np.random.default_rng(0), shape, np.float32)
    found = call("matvec", a, a[:, 1], implementation=kernel_implementation)
    np.testing.assert_allclose(
        found, np.einsum("bij,bj->bi", a, a[:, 1], dtype=np.float64), 1e-5, 1e-5
    )


@pytest.mark.quick("interpret-1")
@pytest.mark.parametrize("size", [1, 5000])
def test_argmin_with_ties_and_nan(size, kernel_implementation):
    x = np.random.default_rng(0).integers(1, 300, size).astype(np.float32)
    assert call("argmin", x, implementation=kernel_implementation) == x.argmin()
    x[size // 2 :: 7] = np.nan
    assert call("argmin", x, implementation=kernel_implementation) == x.argmin()


def test_the_error_that_the_page_shows():
    with pytest.raises(Exception, match=re.escape(re.search(r"IndexError: .*", PAGE)[0])):
        call(
            "argmin",
            np.ones(6000, np.float32),
            implementation="interpret",
            edit=lambda code: code.replace(", mask=i < x.size", ""),
        )
