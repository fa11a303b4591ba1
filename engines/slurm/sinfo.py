"""What sinfo says about the partitions and their nodes."""

import re
from collections import Counter, defaultdict
from typing import NamedTuple

from sisyphus.engines.slurm import accounting

COMMAND = ["sinfo", "--noheader", "--exact", "--format=%P|%a|%l|%s|%D|%m|%c|%G|%t"]

_GPUS = re.compile(r"(?:^|,)gpu:(?:([^:,(]+):)?(\d{1,9})(?=$|[,(])")
_OUT_OF_SERVICE = re.compile(r"down|drain|fail|inval|maint|unk|\*$")


class Nodes(NamedTuple):
    """Nodes of one kind and state in a partition."""

    is_default: bool
    is_open: bool
    hours: float
    most_in_a_job: int  # 0 is no limit
    number: int
    gigabytes: float
    cpus: int
    gpus: Counter[str]  # by type, which may be empty
    in_service: bool


def parse(lines: list[str]) -> dict[str, list[Nodes]]:
    found = defaultdict(list)
    for fields in (line.strip().split("|") for line in lines):
        if len(fields) == 9 and fields[4].isdecimal():  # not a site's banner
            name, availability, limit, job_size, count, megabytes, cpus, resources, state = fields
            gpus: Counter[str] = Counter()
            for gpu_type, number in _GPUS.findall(resources):
                gpus[gpu_type] += int(number)
            found[name.removesuffix("*")].append(
                Nodes(
                    is_default=name.endswith("*"),
                    is_open=availability == "up",
                    hours=accounting.hours_of(limit),
                    most_in_a_job=_number(job_size.rpartition("-")[2]),
                    number=_number(count),
                    gigabytes=_number(megabytes) / 1024,
                    cpus=_number(cpus),
                    gpus=gpus,
                    in_service=not _OUT_OF_SERVICE.search(state),
                )
            )
    return dict(found)


def _number(text: str) -> int:
    """sinfo shortens a large limit to, say, 2K."""
    match = re.match(r"(\d{1,15})(K?)", text)
    return int(match[1]) * (1024 if match[2] else 1) if match else 0
