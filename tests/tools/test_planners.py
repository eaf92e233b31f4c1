"""The tool that times and fits the planners: on stored timings, and on known costs."""

import dataclasses
import json
import types

import jax
import numpy as np
import pytest

from pallas_kernels import team
from tools.planners import __main__ as command_line
from tools.planners import fitting, problems, report, samples, store, timing
from tools.planners.planners import PLANNERS, Planner
from tools.planners.regret import choice, estimated_us, regret, timed_cases

DEVICE = team.ASSUMED_DEVICE


@dataclasses.dataclass(frozen=True)
class Split:
    """A toy tiling: `work` shared among `parts`, each of which has an overhead."""

    work: int
    parts: int


@dataclasses.dataclass(frozen=True)
class Costs:
    each: float
    overhead: float


TRUE, WRONG = Costs(1.0, 4.0), Costs(1.0, 1.0)


def toy_cycles(split, device, costs):
    return device.cycles_per_us * (
        costs.each * split.work / split.parts + costs.overhead * split.parts
    )


def toy_ranked(work, device, costs):
    return sorted((Split(work, 2**n) for n in range(7)), key=lambda s: toy_cycles(s, device, costs))


def toy_timings(constants, works, in_benchmark=False):
    """Every tiling is timed, and takes what TRUE says."""
    module = types.ModuleType("toy")
    module.ranked = toy_ranked
    planner = Planner("toy", module, constants, tuple[int], Split, toy_cycles, program=None)
    timings = store.Timings(planner, [], jax_version="1")
    for work in works:
        us = {s: estimated_us(timings, s, TRUE) for s in toy_ranked(work, DEVICE, TRUE)}
        timings.cases.append(store.Case(f"work {work}", in_benchmark, (work,), us))
    return timings


@pytest.fixture(scope="module", params=PLANNERS)
def stored(request):
    return store.load(PLANNERS[request.param], store.H200_FOLDER)


def test_stored_timings_load_and_save_unchanged(stored, tmp_path):
    assert "H200" in stored.device.name and len(timed_cases(stored)) > 50
    stored.save(tmp_path)
    (saved,) = tmp_path.iterdir()
    assert saved.read_text() == (store.H200_FOLDER / saved.name).read_text()


def test_the_models_are_to_scale(stored):
    """The filters' estimates are compared with each other's, and with the FFT's."""
    firsts = (next(iter(case.us.items())) for case in timed_cases(stored))
    ratios = [estimated_us(stored, tiling, stored.planner.constants) / us for tiling, us in firsts]
    assert 0.85 < np.median(ratios) < 1.15


def test_a_benchmark_problem_gets_a_timed_tiling_that_traces(stored):
    case = next(case for case in stored.cases if case.in_benchmark)
    tiling = choice(stored, case, stored.planner.constants)
    assert case.us[tiling] < 1.15 * min(case.us.values())
    function, operands = stored.planner.program(tiling, team.Target(stored.device))
    with team.kernel_settings():
        (result,) = jax.tree.leaves(jax.eval_shape(function, *operands))
    assert result.dtype == operands[0].dtype


def test_a_call_s_problems_are_listed_once():
    all_timings = [store.Timings(planner, []) for planner in PLANNERS.values()]
    call = next(call for call in samples.calls() if call.name == "dense layer 0")
    problems.add(all_timings, [call, call], in_benchmark=False)
    assert [len(timings.cases) for timings in all_timings] == [0, 0, 0, 0, 0, 1]
    stored = store.load(PLANNERS["tensor_core"], store.H200_FOLDER)
    assert all_timings[-1].cases[0].problem in [case.problem for case in stored.cases]


def test_a_fit_recovers_planted_constants_and_holds_on_other_problems():
    timings = toy_timings(Costs(2.0, 1.0), [16 * 2**n + n for n in range(10)])
    fitted = fitting.fit(timings, timings.cases)
    assert dataclasses.astuple(fitted) == pytest.approx(dataclasses.astuple(TRUE), rel=0.05)
    choices = fitting.held_out_choices(timings, timings.cases)
    assert regret(timings.cases, choices).worst < 1.01


def test_a_held_out_problem_s_group_is_not_in_its_fit(monkeypatch):
    timings, fitted_on = toy_timings(TRUE, range(100, 108)), []
    for case in timings.cases:
        case.source = f"row {case.problem[0] // 2}, variant {case.problem[0] % 2}"
    monkeypatch.setattr(fitting, "fit", lambda _, cases: fitted_on.append(cases) or TRUE)
    fitting.held_out_choices(timings, timings.cases)
    assert [(len(cases), len({c.group for c in cases})) for cases in fitted_on] == [(6, 3)] * 4


@pytest.mark.parametrize(("in_benchmark", "parts"), [(False, 8), (True, 16)])
def test_a_fit_keeps_a_benchmark_problem_as_fast(in_benchmark, parts):
    timings = toy_timings(WRONG, [200 + 10 * n for n in range(30)])
    odd = timings.cases[0]
    odd.in_benchmark, odd.us[Split(200, 16)] = in_benchmark, odd.us[Split(200, 8)] / 1.05
    assert choice(timings, odd, fitting.fit(timings, timings.cases)).parts == parts


def test_the_report_s_figures():
    # Of work 64, WRONG takes 8 parts and expects 16 us. They take 40, and 4 parts take 32.
    # Of work 1, both take one part, of which WRONG expects 2 us and gets 5.
    assert list(report.lines(toy_timings(WRONG, [64, 1], in_benchmark=True), TRUE)) == [
        "toy: 14 tilings of 2 problems, on H100 with JAX 1",
        "  regret: mean 1.125, worst 1.25",
        "  estimate over time: median 0.40, and 0.40 to 0.40 for four in five",
        "  with the other constants:",
        "    regret: mean 1.000, worst 1.00",
        "    estimate over time: median 1.00, and 1.00 to 1.00 for four in five",
        "    work 64: 40.0 to 32.0 us, -20.0%",
    ]


def test_the_report_owns_to_a_choice_that_was_not_timed():
    timings = toy_timings(TRUE, [64, 1])
    del timings.cases[0].us[Split(64, 4)]
    assert "choices not timed: 1" in list(report.lines(timings))[-1]


def test_the_choices_are_timed_first_and_nothing_twice():
    timings = toy_timings(TRUE, [64])
    case = dataclasses.replace(timings.cases[0], us={Split(64, 1): 68.0})
    tilings = timing.untimed(timings.planner, timing.Job("toy", 0, case, [TRUE, WRONG], 6), DEVICE)
    assert tilings[:2] == [Split(64, 4), Split(64, 8)]
    assert len({*tilings, *case.us}) == len(tilings) + 1 == 6


def test_the_commands_pass_constants_through_a_file(tmp_path, monkeypatch, capsys):
    timings, path = toy_timings(WRONG, [16 * 2**n + n for n in range(10)]), tmp_path / "fit.json"
    monkeypatch.setitem(PLANNERS, "toy", timings.planner)
    options = ["--planners", "toy", "--timings", str(tmp_path), "--constants", str(path)]
    with pytest.raises(SystemExit, match="run `collect`"):
        command_line.main(["fit", *options])
    timings.save(tmp_path)
    with pytest.raises(SystemExit, match=r"fit\.json must hold constants"):
        command_line.main(["report", *options])
    with pytest.raises(SystemExit, match="make its folder"):
        command_line.main(["fit", *options[:-1], str(tmp_path / "absent" / "fit.json")])
    command_line.main(["fit", *options])
    assert json.loads(path.read_text())["toy"]["overhead"] == pytest.approx(4, rel=0.05)
    command_line.main(["report", *options])
    assert "other constants:\n    regret: mean 1.000" in capsys.readouterr().out
