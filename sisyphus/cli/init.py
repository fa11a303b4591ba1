"""`sis init`: writes a minimal working setup."""

import argparse
import math
import os
import shlex

from sisyphus.base.errors import UserError
from sisyphus.cli.command import Parser
from sisyphus.engines.batch import scheduler
from sisyphus.engines.slurm import checks

_SETTINGS = '''\
"""Where and how jobs run. Nothing here changes a job's id."""

import os
import sys

from sisyphus import gs

AUTO_START = True  # `sis manager` starts without asking

# Tasks start in a cleaned environment. These let them use the Python, programs and libraries of your modules, conda
# or venv. `sis doctor` names further variables that may matter.
if os.path.dirname(sys.executable) not in os.get_exec_path():
    os.environ["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
gs.DEFAULT_ENVIRONMENT_SET.pop("PATH", None)
gs.DEFAULT_ENVIRONMENT_KEEP |= {
    *("PATH", "LD_LIBRARY_PATH", "LIBRARY_PATH", "CPATH", "PYTHONPATH", "PYTHONHOME", "PYTHONUSERBASE"),
    *("PYTHONNOUSERSITE", "VIRTUAL_ENV", "CONDA_PREFIX", "EBPYTHONPREFIXES", "CUDA_HOME", "ROCM_PATH", "KRB5CCNAME"),
    *("SLINGSHOT_VNIS", "SLINGSHOT_DEVICES", "SLINGSHOT_SVC_IDS", "SLINGSHOT_TCS"),  # which Slurm sets for each job
    *(name for name in os.environ if name.startswith(("HF_", "EBROOT", "NCCL_", "FI_", "UCX_", "SLINGSHOT_"))),
}


'''

_LOCAL_ENGINE = """\
def engine():
    from sisyphus.engines import LocalEngine

    return LocalEngine(cpus=max(2, os.cpu_count() or 1), lock_gpus=True)
"""

_SLURM_ENGINE = """\
def engine():
    from sisyphus.engines import EngineSelector, LocalEngine, Partition, SlurmEngine

    # From sinfo. A task goes to the first that fits, so put the cheapest first, and delete those that are not for you.
    # TODO: sinfo does not tell whether a partition needs account=, qos= or env=. `sis doctor` tries each.
    partitions = [
{rows}
    ]
    cluster = SlurmEngine(default_rqmt={{"cpu": 1, "mem": 1, "time": 1}}, partitions=partitions)
    return EngineSelector({{"short": LocalEngine(cpus=2, lock_gpus=True), "long": cluster}}, default_engine="long")
"""

_CONFIG = '''\
"""What to compute. `sis manager config.py` calls py()."""

from recipe.words import count_words, write_text

from sisyphus import tk


def py():
    text = write_text("one must imagine Sisyphus happy")
    count = count_words(text.out_dir)  # an output among the arguments makes this job wait for that one
    count.add_alias("count")
    tk.register_output("words.txt", count.out)
'''

_RECIPE = '''\
"""Jobs: how things are computed."""

from sisyphus.jobs import function_job


@function_job(mini_task=True)
def write_text(text, *, out_dir):  # the job gives it out_dir, a folder for its files
    (out_dir / "text.txt").write_text(text, encoding="utf-8")


@function_job(rqmt={"cpu": 1, "mem": 1, "time": 1})  # gigabytes and hours
def count_words(folder):
    return len((folder / "text.txt").read_text(encoding="utf-8").split())  # this becomes job.out
'''

_FILES = {
    "settings.py": _SETTINGS + _LOCAL_ENGINE,
    "config.py": _CONFIG,
    "recipe/__init__.py": "",
    "recipe/words.py": _RECIPE,
    ".gitignore": "/work\n/alias\n/output\n/log\n__pycache__/\n",
}
_SINFO_TIMEOUT_S = 60
_KEPT_IF_PRESENT = (".gitignore", "recipe/__init__.py")


def add_arguments(parser: Parser) -> None:
    parser.epilog = "Example: sis init my-setup"
    parser.add_argument("directory", nargs="?", default=".", metavar="DIR", help="made if need be; default: here")
    parser.add_argument("--slurm", action="store_true", help="run on this Slurm cluster, with the partitions of sinfo")
    parser.set_defaults(needs_settings=False)


def run(options: argparse.Namespace) -> int:
    paths = {name: os.path.join(options.directory, name) for name in _FILES}
    present = [name for name, path in paths.items() if os.path.lexists(path)]
    in_the_way = [name for name in present if name not in _KEPT_IF_PRESENT]
    if in_the_way:
        raise UserError(
            f"{options.directory} already has {', '.join(in_the_way)}, so nothing was written. Name a new folder."
        )
    files = dict(_FILES)
    if options.slurm:
        files["settings.py"] = _SETTINGS + _slurm_engine()
    try:
        for name in paths.keys() - present:
            os.makedirs(os.path.dirname(paths[name]), exist_ok=True)
            with open(paths[name], "x", encoding="utf-8") as file:
                file.write(files[name])
    except OSError as error:
        raise UserError(
            f"{error.filename} cannot be written: {error.strerror}. Name a folder that you can write."
        ) from None
    print(f"Wrote a setup to {options.directory}.", end=" ")
    if options.slurm:
        print("Its settings.py marks with TODO what Slurm does not tell, and `sis doctor` checks it.", end=" ")
    print("Run it with:\n")
    folder = f"./{options.directory}" if options.directory.startswith("-") else options.directory or "."
    print(f"  cd {shlex.quote(folder)} && sis manager config.py && cat output/words.txt")
    return 0


def _slurm_engine() -> str:
    reply = scheduler.decoded(*scheduler.run(checks.SINFO, None, None, _SINFO_TIMEOUT_S))
    partitions = checks.parse_sinfo(reply.lines) if reply.status == 0 else {}
    if not partitions:
        raise UserError(
            f"Slurm names no partition ({reply.text or 'sinfo said nothing'}), so nothing was written. "
            "Run this on a login node of the cluster, or leave out --slurm."
        )
    names = sorted(partitions, key=lambda name: not partitions[name][0].is_default)
    return _SLURM_ENGINE.format(
        rows="\n".join(f"        {row}" for name in names for row in _rows(name, partitions[name]))
    )


def _rows(name: str, nodes: list[checks.Nodes]) -> list[str]:
    """Whatever text Slurm gave goes through repr(), in a comment too."""
    fields: dict[str, object] = {}
    notes = []
    types = sorted({gpu_type for one in nodes for gpu_type in one.gpus})
    if gpus := max(one.gpus.total() for one in nodes):
        fields |= {"gpus_per_node": gpus, "gpu_mem": None}
        notes.append("# TODO: gpu_mem, the gigabytes on each GPU, which Slurm does not know.")
        if len(types) > 1:
            notes.append(f"# TODO: it mixes the GPU types {types!r}. Give the gpu_mem of the smallest.")
        elif types[0]:
            fields["gpu_type"] = types[0]
    if math.isfinite(hours := nodes[0].hours) and (minutes := int(hours * 60 + 1e-6)):
        fields["max_time"] = f"{minutes // 60}:{minutes % 60:02}:00" if minutes % 60 else minutes // 60
    else:
        notes.append("# TODO: max_time, if a QOS sets one. The partition itself has none.")
    if gigabytes := int(max(one.gigabytes for one in nodes)):
        fields["max_mem"] = gigabytes
    else:
        notes.append("# TODO: its nodes declare no memory. SlurmEngine may need has_memory_resource=False.")
    if nodes[0].most_in_a_job:
        fields["max_nodes"] = min(nodes[0].most_in_a_job, max(sum(one.number for one in nodes), 1))
    row = f"Partition({', '.join([repr(name), *(f'{key}={value!r}' for key, value in fields.items())])}),"
    return [*notes, row] if nodes[0].is_open else [f"# {row}  # closed when this was written"]
