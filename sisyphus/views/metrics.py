"""Reads the metrics that a user has asked for, as NAME, NAME:min or NAME:max."""

import itertools
import logging
import math
from collections.abc import Collection, Mapping, Sequence

from sisyphus.base.errors import BadValue
from sisyphus.base.notices import printable, some
from sisyphus.base.versioned_json import passing_over_newer
from sisyphus.job import Job
from sisyphus.store import metrics_file
from sisyphus.store.job_folder import folder_of
from sisyphus.store.metrics_file import Curve, Point
from sisyphus.views.states import passing_over_denial

_BEST = {"min": min, "max": max}
_MOST_NAMED = 50


def metrics_of(trainings: Mapping[Job, bool], wanted: Sequence[str]) -> dict[Job, dict[str, Point]]:
    """`trainings` says of each whether it is finished. A metric's own name may end in :min or :max, and then counts."""
    found = {job: _latest(job, wanted) if wanted else {} for job in trainings}
    others = [typed for typed in wanted if not any(typed in points for points in found.values())]
    if best := [typed for typed in others if ":" in typed and typed.rpartition(":")[2] in _BEST]:
        for job, points in found.items():
            points.update(_best(job, best))
    if unknown := [typed for typed in others if not any(typed in points for points in found.values())]:
        _refuse(trainings, unknown)
    return found


def _file(job: Job) -> str:
    return metrics_file.file_of(folder_of(job).path)


def _latest(job: Job, names: Collection[str]) -> dict[str, Point]:
    with passing_over_denial(job._sis_id()):
        return metrics_file.latest(_file(job), names)
    return {}


def _best(job: Job, wanted: Sequence[str]) -> dict[str, Point]:
    found = {}
    with passing_over_denial(job._sis_id()), passing_over_newer():
        curves = metrics_file.Follower(_file(job), {typed.rpartition(":")[0] for typed in wanted}).curves()
        for typed in wanted:
            name, _, mode = typed.rpartition(":")
            if name in curves:
                found[typed] = best_of(curves[name], mode)
    return found


def best_of(curve: Curve, mode: str) -> Point:
    """Of equals the earliest, and NaN only if there is nothing else."""
    best = _BEST[mode](itertools.filterfalse(math.isnan, curve.values), default=None)
    return curve[-1 if best is None else curve.values.index(best)]


def _refuse(trainings: Mapping[Job, bool], unknown: Sequence[str]) -> None:
    """Unless it is too early to tell, or a restart has taken all its values back."""
    logged: set[str] = set()
    for job in trainings:
        with passing_over_denial(job._sis_id()):
            logged |= metrics_file.logged_names(_file(job))
    unknown = [typed for typed in unknown if logged.isdisjoint([typed, *(typed.removesuffix(f":{m}") for m in _BEST)])]
    if not unknown:
        return
    fault = f"No row has the metric {some(list(map(repr, unknown)))}"
    if logged:
        listed = printable(some(sorted(logged), _MOST_NAMED))
        raise BadValue(f"{fault}. So far they have logged: {listed}. Give NAME, NAME:min or NAME:max.")
    if not trainings:
        raise BadValue(f"{fault}: none of these jobs is a training, or uses exactly one. Choose the trainings.")
    if all(trainings.values()):
        raise BadValue(f"{fault}, nor any other. Call training.log_metrics(), or give the job framework=.")
    logging.warning("%s, nor any other yet.", fault)
