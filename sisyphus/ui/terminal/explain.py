"""Says why a job is new although the work directory has a similar one."""

import os

from sisyphus.base.errors import UserError
from sisyphus.job import Job, created_jobs
from sisyphus.model.job_parts import folder_of
from sisyphus.model.job_setup import argument_record
from sisyphus.store import argument_records, filesystem
from sisyphus.store.job_folder import JobFolder

_MOST_COMPARED = 30
_MOST_SHOWN = 3


def why_new(job: Job) -> str | None:
    """Compares with the latest jobs of its class that the config no longer builds."""
    parent, own_name = os.path.split(folder_of(job).path)
    module, prefix = os.path.dirname(job._sis_id()), f"{type(job).__name__}."
    names = [name for name in filesystem.listing(parent) if name.startswith(prefix) and ".cleared." not in name]
    names = [name for name in names if name != own_name and f"{module}/{name}" not in created_jobs]
    latest = sorted(names[: 10 * _MOST_COMPARED], key=lambda name: filesystem.age_s(f"{parent}/{name}"))[
        :_MOST_COMPARED
    ]
    candidates = []
    own = argument_record(job) if latest else {}
    for name in latest:
        try:
            record = JobFolder(f"{parent}/{name}").arguments()
        except (OSError, UserError):
            continue
        if record is not None:
            candidates.append((argument_records.differences(record, own, job._sis_unhashed_names()), name))
    if not candidates:
        return None
    differences, name = min(candidates, key=lambda candidate: len(candidate[0]))
    if not differences:
        return f"it has the arguments of {name}, so its hash() or __sis_version__ has changed"
    shown = [str(difference) for difference in differences[:_MOST_SHOWN]]
    if len(differences) > len(shown):
        shown.append(f"and {len(differences) - len(shown)} more")
    return f"compared with {name}: {'; '.join(shown)}"
