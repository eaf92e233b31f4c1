"""`python -m tools.planners`. See docs/planners.md."""

import argparse
import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path

from tools.planners import fitting, problems, report, store, timing
from tools.planners.planners import PLANNERS, Constants
from tools.planners.regret import regret, timed_cases, timed_choice


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m tools.planners")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, help: str, constants: str | None = None) -> argparse.ArgumentParser:
        each = commands.add_parser(name, help=help, description=help)
        each.add_argument("--planners", nargs="+", choices=PLANNERS, default=list(PLANNERS))
        each.add_argument("--timings", type=Path, default=store.H200_FOLDER, metavar="FOLDER")
        if constants:
            each.add_argument("--constants", type=Path, metavar="FILE", help=constants)
        return each

    command("collect", "list the problems of the benchmark and of the samples")
    time = command("time", "time tilings on the present GPU", "also time these constants' choices")
    time.add_argument(
        "--tilings", type=int, default=0, help="time others until each problem has this many"
    )
    time.add_argument("--match", default="", metavar="REGEX", help="of a problem's row or sample")
    time.add_argument("--seconds", type=float, default=600, help="stop after this long")
    command(
        "fit",
        "fit the constants, and judge them on held-out problems",
        "write them here; if the file exists, start from it",
    )
    command("report", "say how far the choices are from the best", "compare these constants")
    return parser


def _read_constants(path: Path | None) -> dict[str, Constants]:
    try:
        stored = json.loads(path.read_text()) if path else {}
        return {name: type(PLANNERS[name].constants)(**values) for name, values in stored.items()}
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise SystemExit(f"{path} must hold constants as `fit` writes them: {error!r}") from None


def _fit(timings: store.Timings, start: Constants | None) -> Constants:
    cases = timed_cases(timings)
    fitted = fitting.fit(timings, cases, start)
    print(f"{timings.planner.name}: regret among the timed tilings")
    for name, constants in ("present", timings.planner.constants), ("fitted", fitted):
        print(f"  {name}: {regret(cases, [timed_choice(timings, c, constants) for c in cases])}")
    print(f"  held out: {regret(cases, fitting.held_out_choices(timings, cases))}")
    print(f"  {fitted}", flush=True)
    return fitted


def main(arguments: Sequence[str] | None = None) -> None:
    args = _parser().parse_args(arguments)
    all_timings = [store.load(PLANNERS[name], args.timings) for name in args.planners]
    if args.command == "collect":
        problems.add_all(all_timings)
        for timings in all_timings:
            timings.save(args.timings)
            print(f"{timings.planner.name}: {len(timings.cases)} problems")
        return
    for timings in all_timings:
        if not timings.cases or (args.command != "time" and len(timed_cases(timings)) < 2):
            step = "time --tilings 8" if timings.cases else "collect"
            raise SystemExit(
                f"{args.timings} has too little for {timings.planner.name}; run `{step}`."
            )
    is_new = args.command == "fit" and args.constants and not args.constants.exists()
    if is_new and not args.constants.parent.is_dir():  # Say so before minutes of fitting.
        raise SystemExit(f"Can't write {args.constants}; make its folder first.")
    others = _read_constants(None if is_new else args.constants)
    if args.command == "fit":
        others |= {t.planner.name: _fit(t, others.get(t.planner.name)) for t in all_timings}
        if args.constants:
            args.constants.write_text(json.dumps(others, indent=2, default=dataclasses.asdict))
        return
    if args.command == "time":
        timing.time_all(all_timings, args.timings, others, args.tilings, args.match, args.seconds)
        return
    for timings in all_timings:
        print(*report.lines(timings, others.get(timings.planner.name)), sep="\n", flush=True)


if __name__ == "__main__":
    main()
