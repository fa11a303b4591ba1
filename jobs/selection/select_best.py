"""Picks the best of named scores, or the best checkpoint by the scores that on_checkpoint has collected."""

import math
import numbers
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from sisyphus.base import filesystem
from sisyphus.base.errors import BadValue, UserError, UserTypeError
from sisyphus.delayed_ops import DelayedBase
from sisyphus.identity.path_search import find_paths
from sisyphus.job import Job
from sisyphus.job_path import Path, Variable
from sisyphus.jobs.selection.results import CheckpointResults
from sisyphus.jobs.selection.standings import aligned
from sisyphus.model.traits import Traits, traits_of
from sisyphus.store import literals
from sisyphus.task import Task

_Results = CheckpointResults | Sequence[CheckpointResults] | Mapping[str, Any]
_LONGEST_NUMBER = 100


class _Row(NamedTuple):
    name: str
    score: float
    step: int | None = None  # of a checkpoint


class SelectBestJob(Job):
    """The checkpoint or name with the lowest score, or with mode="max" the highest. Of equals the first; no NaN."""

    __module__ = "sisyphus.jobs"  # part of the id, wherever this file is

    def __init__(self, results: _Results, mode: str = "min", *, key: str | None = None) -> None:
        self.results = _named(results)
        self.mode = mode
        self.key = key

        if self._collections():
            self.out_checkpoint = self.output_path("checkpoint")
            self.out_step = self.output_var("step")
        self.out_name = self.output_var("name")
        self.out_score = self.output_var("score")
        self.out_table = self.output_path("table.txt")

    @classmethod
    def hash(cls, parsed_args: dict[str, Any]) -> str:
        if cls.__init__ is not SelectBestJob.__init__:
            return super().hash(parsed_args)
        mode, key = parsed_args["mode"], parsed_args["key"]
        if mode not in ("min", "max"):
            raise BadValue(f'SelectBestJob has no mode {mode!r}. Give "min" for a loss, or "max" for an accuracy.')
        hashed = {"results": list(_named(parsed_args["results"]).items()), "mode": mode}
        return super().hash(hashed if key is None else {**hashed, "key": key})

    def update(self) -> None:
        """Makes the evaluations its inputs, so that removing one of them with its descendants removes this too."""
        for path in find_paths([collection.get() for collection in self._collections().values()]):
            self.add_input(path)

    def _collections(self) -> dict[str, CheckpointResults]:
        """Empty if it has plain scores."""
        return {name: one for name, one in self.results.items() if isinstance(one, CheckpointResults)}

    def tasks(self) -> Iterator[Task]:
        yield Task("run", resume="run", mini_task=True)

    def run(self) -> None:
        rows = list(self._rows())
        choose = min if self.mode == "min" else max
        best = choose((row for row in rows if not math.isnan(row.score)), key=lambda row: row.score, default=None)
        table = self._table(rows, best)
        filesystem.write_atomically(self.out_table.get_path(), table.encode())
        print(table, end="")
        if not rows:
            raise UserError("There is nothing to select from: no checkpoint has a score. The function must return one.")
        if best is None:
            what = "No checkpoint" if self._collections() else "Nothing"
            raise UserError(f"{what} can be selected, because every score is NaN. Look at the training's loss.")
        if best.step is not None:
            self._take_checkpoint(self.results[best.name].checkpoint(best.step).get_path(), best.step)
        if hasattr(self, "out_name"):  # not in a job that an earlier release has saved
            self.out_name.set(best.name)
        self.out_score.set(best.score)

    def _rows(self) -> Iterator[_Row]:
        for name, one in self.results.items():
            if isinstance(one, CheckpointResults):
                yield from (_Row(name, self._score(result, f"step {n}"), n) for n, result in one.get().items())
            else:
                yield _Row(name, self._score(one, repr(name)))

    def _take_checkpoint(self, checkpoint: str, step: int) -> None:
        if not filesystem.is_visible(checkpoint):
            raise UserError(
                f"The best checkpoint, step {step}, was pruned before this selection was added. "
                "To select among the others, let the function return None for it."
            )
        filesystem.remove_tree(self.out_checkpoint.get_path())
        filesystem.link_tree(checkpoint, self.out_checkpoint.get_path())
        self.out_step.set(step)

    def _score(self, result: Any, subject: str) -> float:
        value = _resolved(result)
        if self.key is not None:
            if not isinstance(value, Mapping) or self.key not in value:
                raise UserError(f"The result for {subject} has no key {self.key!r}: it is {value!r:.200}.")
            value = _resolved(value[self.key])
        if value is None:
            return math.nan
        if isinstance(value, numbers.Real | str):
            try:
                return float(value)
            except ValueError:
                pass
        remedy = "Pick one entry with key=." if isinstance(value, Mapping) else "Return a Variable that holds one."
        raise UserError(f"The score for {subject} is {value!r:.200}, which is not a number. {remedy}")

    def _table(self, rows: list[_Row], best: _Row | None) -> str:
        lines = [["results", "step", self.key or "score", ""]]
        lines += [[row.name, str(row.step), f"{row.score:.6g}", "best" if row is best else ""] for row in rows]
        if not self._collections():
            return aligned([[name, *rest] for name, _, *rest in lines])
        return aligned(lines) if len(self.results) > 1 else aligned([line[1:] for line in lines], names=0)


class _Traits(Traits):
    job: SelectBestJob

    def chosen(self) -> list[Job] | None:
        name = chosen_name(self.job.out_name) if hasattr(self.job, "out_name") else None
        return None if name is None else [path.creator for path in find_paths(self.job.results[name]) if path.creator]


traits_of.register(SelectBestJob, _Traits)


def chosen_name(variable: Variable) -> str | None:
    """By the file alone, so it asks no job."""
    try:
        return str(literals.read_variable(variable.get_path(), False))
    except (OSError, UserError):
        return None


def _named(results: Any) -> dict[str, Any]:
    """Collections without a name are numbered from 1."""
    named = results
    if not isinstance(results, Mapping):
        named = dict(enumerate(results if isinstance(results, list | tuple) else [results], 1))
    are_collections = all(isinstance(one, CheckpointResults) for one in named.values())
    if not named or not (are_collections or (named is results and all(map(_is_plain_score, named.values())))):
        raise UserTypeError(
            "SelectBestJob takes what on_checkpoint returns, or a list of those, or a dict of them by name, "
            "as in SelectBestJob(training.on_checkpoint(evaluate)). "
            'Or it takes a dict of scores by name, as in {"small": evaluation.out_loss}.'
        )
    return {str(name): result for name, result in named.items()}


def _is_plain_score(value: Any) -> bool:
    return isinstance(value, numbers.Real | DelayedBase | Mapping) and not isinstance(value, CheckpointResults)


def _resolved(value: Any) -> Any:
    if isinstance(value, Path) and os.path.isfile(value):
        with open(value, errors="replace") as file:
            return file.read(_LONGEST_NUMBER).strip()
    return value.get() if isinstance(value, DelayedBase) else value
