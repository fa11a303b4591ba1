"""Successive halving. Each rung's choice is a job, whose update() asks for the next leg of the runs that go on."""

from __future__ import annotations

import itertools
import logging
import numbers
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from sisyphus.base import filesystem, notices
from sisyphus.base.errors import BadValue, UserError, UserTypeError
from sisyphus.checkpoints import finding
from sisyphus.job import Job, JobSingleton
from sisyphus.job_path import Variable
from sisyphus.jobs.recovery import RecoverableJob
from sisyphus.jobs.selection.rung_path import RungPath
from sisyphus.jobs.selection.select_best import chosen_name
from sisyphus.jobs.selection.standings import Leg, Standings
from sisyphus.model.traits import Traits, traits_of
from sisyphus.store import literals, metrics_file
from sisyphus.task import Task

_DEFAULT_KEEP = 1 / 3
_LARGEST_DENOMINATOR = 10**6


class Runs(Mapping[str, RecoverableJob]):
    """A job that is given other jobs waits for all their outputs. These stay out of sight, and out of a saved job."""

    def __init__(self, jobs: Mapping[Any, Any]) -> None:
        self._jobs = {str(name): job for name, job in jobs.items()}
        if len(self._jobs) < len(jobs):
            raise BadValue("Sweep got two runs whose names are the same as text. Give each its own.")

    def __getitem__(self, name: str) -> RecoverableJob:
        return self._jobs[name]  # type: ignore[no-any-return]

    def __iter__(self) -> Iterator[str]:
        return iter(self._jobs)

    def __len__(self) -> int:
        return len(self._jobs)

    def __repr__(self) -> str:
        return repr(self._jobs)

    def __sis_state__(self) -> dict[str, str | None]:
        return {name: job and job._sis_id() for name, job in self._jobs.items()}

    def __deepcopy__(self, memo: dict[int, Any]) -> Runs:
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {"_jobs": dict.fromkeys(self._jobs)}


class _TakesRuns(JobSingleton):
    def __call__(cls, /, *args: Any, **kwargs: Any) -> Any:
        def hidden(value: Any) -> Any:
            are_jobs = isinstance(value, Mapping) and value and all(isinstance(one, Job) for one in value.values())
            return Runs(value) if are_jobs else value

        return super().__call__(*map(hidden, args), **{name: hidden(value) for name, value in kwargs.items()})


class _Rules(NamedTuple):
    runs: Runs
    metric: str
    mode: str
    rungs: list[int]
    keep: Fraction

    def hashed(self) -> dict[str, Any]:
        """These are in job ids."""
        halving = {"rungs": self.rungs, "keep": str(self.keep)} if self.rungs else {}
        return {"runs": self.runs.__sis_state__(), "metric": self.metric, "mode": self.mode, **halving}


class _Choice(Job, metaclass=_TakesRuns):
    """Ranks the runs at one step, or at their end."""

    def _set_up(self, rules: _Rules, step: int | None, earlier: Sequence[int]) -> None:
        self.runs, self.metric, self.mode, _, self.keep = rules
        self.step = step
        self.entrants: dict[str, RungPath] = {}
        self.earlier: Variable | None = None
        if earlier:
            self.earlier = SweepRung(self.runs, self.metric, self.mode, earlier, self.keep).out_standings
        else:
            self._enter(self.runs)
        self.out_table = self.output_path("table.txt")

    def _enter(self, names: Iterable[str]) -> None:
        own_name = self._sis_id().rpartition("/")[2]
        for name in names:
            if name not in self.entrants:
                path = RungPath(self.runs[name], own_name, self.step, self.metric, self._may_close)
                self.entrants[name] = self.add_input(path)

    def _before(self) -> Standings:
        if self.earlier is None:
            return Standings(sorted(self.runs), len(self.runs))
        return Standings.parse(literals.read_variable(self.earlier.get_path(), False))

    def _may_close(self) -> bool:
        """If every run has failed, the fault is hardly theirs. Then it waits, and goes on once they are retried."""
        paths = list(self.entrants.values())
        if not all(path.has_arrived() or path.failure() for path in paths):
            return False
        return any(path.has_arrived() for path in paths) or len(paths) < len(self._before().order)

    def update(self) -> None:
        """If none of those that were to go on has a score, the next in line takes their place."""
        before = self._before()
        for path in self.entrants.values():
            path.check_not_started_afresh()
        if not self.entrants:
            self._enter(before.order[: before.going_on])
        elif len(self.entrants) < len(before.order) and not self._has_a_score():
            self._enter([before.order[len(self.entrants)]])

    def _has_a_score(self) -> bool:
        return any(path.result.score is not None for path in self.entrants.values())

    def tasks(self) -> Iterator[Task]:
        yield Task("run", resume="run", mini_task=True)

    def _choose(self) -> Standings:
        leg = Leg(self.step, {name: path.result for name, path in self.entrants.items()})
        standings = self._before().after(leg, self.mode, self.keep)
        table = standings.table()
        filesystem.write_atomically(self.out_table.get_path(), table.encode())
        print(table, end="")
        if not standings.going_on:
            raise UserError(self._why_no_score())
        return standings

    def _why_no_score(self) -> str:
        when = "at its end" if self.step is None else f"at step {self.step}"
        files = [path.fresh_metrics() for path in self.entrants.values()]
        points = [point for file in files for point in metrics_file.curves(file, [self.metric]).get(self.metric, ())]
        if any(self.step is None or point.step <= self.step for point in points):
            return f"No run has a finite {self.metric!r} {when}, as the table shows. Try other settings."
        if points:
            first = min(point.step for point in points)
            return f"No run has logged {self.metric!r} before step {first}. Put the first rung there, or later."
        fault = f"No run has logged the metric {self.metric!r}" + (
            "." if self.step is None else f" by step {self.step}."
        )
        if names := sorted({name for file in files for name in metrics_file.logged_names(file)}):
            later = "" if self.step is None else ", or put the first rung at a step where it is logged"
            return f"{fault} The runs have logged: {', '.join(names)}. Name one of those{later}."
        return f"{fault} They have logged none at all. Give them framework= or metrics_from=, or call log_metrics()."


class SweepRung(_Choice):
    """The choice at the last of `rungs`. Its id leaves out the later ones, so sweeps that begin alike share it."""

    __module__ = "sisyphus.jobs"  # part of the id, wherever this file is

    def __init__(self, runs: Runs, metric: str, mode: str, rungs: Sequence[int], keep: Fraction) -> None:
        self._set_up(_Rules(runs, metric, mode, list(rungs), keep), rungs[-1], rungs[:-1])
        self.out_standings = self.output_var("standings")

    @classmethod
    def hash(cls, parsed_args: dict[str, Any]) -> str:
        rules = _Rules(**parsed_args)
        return super().hash({**rules.hashed(), "step": rules.rungs[-1]})  # or it would have its sweep's hash

    def run(self) -> None:
        self.out_standings.set(self._choose().record())


class Sweep(_Choice):
    """Trains `runs` from rung to rung, and lets only the best `keep` of them go on each time.

    docs/reference/sweep.md has the details.
    """

    __module__ = "sisyphus.jobs"  # part of the id, wherever this file is

    def __init__(
        self,
        runs: Mapping[str, RecoverableJob],
        metric: str,
        mode: str = "min",
        rungs: Sequence[int] = (),
        keep: float = _DEFAULT_KEEP,
    ) -> None:
        rules = _checked(runs, metric, mode, rungs, keep)
        if not rules.rungs and keep != _DEFAULT_KEEP:
            notices.warn("keep", "Sweep got keep but no rungs, so every run goes to its end. Add rungs=[...].")
        self.rungs = rules.rungs
        self._set_up(rules, None, rules.rungs)
        self.out_checkpoint = self.output_path("checkpoint")
        self.out_name = self.output_var("name")
        self.out_score = self.output_var("score")

    @classmethod
    def hash(cls, parsed_args: dict[str, Any]) -> str:
        is_plain = cls.__init__ is Sweep.__init__
        return super().hash(_checked(**parsed_args).hashed() if is_plain else parsed_args)

    def run(self) -> None:
        name = self._choose().order[0]
        winner = self.entrants[name]
        finding.look_again(winner.folder, winner.layout)
        filesystem.remove_tree(self.out_checkpoint.get_path())
        if (last := finding.newest_whole(winner.folder, winner.layout)) is None:
            logging.warning("%s has no whole checkpoint, so out_checkpoint is not written.", name)
        else:
            filesystem.link_tree(last.path, self.out_checkpoint.get_path())
        self.out_name.set(name)
        self.out_score.set(winner.result.score)


class _Traits(Traits):
    job: Sweep

    def chosen(self) -> list[Job] | None:
        name = chosen_name(self.job.out_name)
        return None if name is None else [self.job.runs[name]]

    def why_unwritten(self, output: str) -> str | None:
        name = chosen_name(self.job.out_name) if output == self.job.out_checkpoint.path else None
        return name and f"the winner {name!r} has saved no whole checkpoint"


traits_of.register(Sweep, _Traits)


def _checked(runs: Any, metric: Any, mode: Any, rungs: Any, keep: Any) -> _Rules:
    if not isinstance(runs, Runs) or not all(isinstance(run, RecoverableJob) for run in runs.values()):
        raise UserTypeError(
            'Sweep takes a dict of one or more TrainingJobs by name, as in {f"lr{lr}": train(lr) for lr in rates}. '
            "Give the jobs themselves, not their outputs."
        )
    if not isinstance(metric, str) or not metric:
        raise BadValue(f'Sweep got metric={metric!r}. Give the name under which the runs log it, as in "eval_loss".')
    if metric.endswith((":min", ":max")):  # as `sis table` takes it
        raise BadValue(f"Sweep got metric={metric!r}. Write metric={metric[:-4]!r}, mode={metric[-3:]!r}.")
    if mode not in ("min", "max"):
        raise BadValue(f'Sweep has no mode {mode!r}. Give "min" for a loss, or "max" for an accuracy.')
    rules = _Rules(runs, metric, mode, _checked_rungs(rungs), _checked_keep(keep))
    first_names: dict[Job, str] = {}
    for name, run in runs.items():
        if (first := first_names.setdefault(run, name)) != name:
            raise BadValue(
                f"Sweep got one job as both {first!r} and {name!r}: nothing that enters the id differs. "
                "Put the difference in args or hashed_env, or drop one name."
            )
        if rules.rungs and run.recover is not None and run.recover.mode == "disabled":
            raise BadValue(
                f'Sweep got rungs, but {name!r} has Recovery(mode="disabled"), so it cannot go on after a pause. '
                "Choose another mode, or drop the rungs."
            )
    return rules


def _checked_rungs(rungs: Any) -> list[int]:
    steps: list[Any] = [] if rungs is None else list(rungs) if isinstance(rungs, Iterable) else [None]
    are_whole = all(isinstance(step, numbers.Integral) and not isinstance(step, bool) for step in steps)
    if not are_whole or any(before >= step for before, step in itertools.pairwise([0, *steps])):
        raise BadValue(f"Sweep got rungs={rungs!r}. Give a list of rising whole steps from 1 up, as in [100, 300].")
    return list(map(int, steps))


def _checked_keep(keep: Any) -> Fraction:
    """As a fraction, or 0.1 of 30 would be rounded up to 4."""
    if isinstance(keep, bool) or not isinstance(keep, numbers.Real) or not 0 < float(keep) <= 1:
        raise BadValue(f"Sweep got keep={keep!r}. Give the share that goes on, above 0 and up to 1, as in 1 / 3.")
    return max(Fraction(float(keep)).limit_denominator(_LARGEST_DENOMINATOR), Fraction(1, _LARGEST_DENOMINATOR))
