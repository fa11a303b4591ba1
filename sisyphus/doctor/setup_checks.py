"""Checks the setup itself: its settings, its engines, the variables that would not reach a task, and its filesystem."""

import difflib
import fnmatch
import os
import runpy
import shutil
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import psutil

from sisyphus import global_settings as gs
from sisyphus.backend.adapter import backends_of
from sisyphus.backend.values import Finding, error, ok, warning
from sisyphus.base import masking, settings_files
from sisyphus.base.errors import UserError
from sisyphus.base.notices import readable_size
from sisyphus.base.settings_files import work_dir_path
from sisyphus.engine import EngineBase, EngineSelector
from sisyphus.model import environment
from sisyphus.ui.text import sis_command

_LIKELY_TYPO = 0.88
_EITHER_TYPE = ("SIS_COMMAND", "SHOW_JOB_TARGETS", "FINISHED_LOG", "NOTIFY", "NOTIFY_ON")
_KINDS: dict[str, tuple[type, ...]] = {
    "True or False": (bool,),
    "a number": (int, float),
    "a string": (str, os.PathLike),
    "a dict": (dict,),
    "a list or set": (list, tuple, set, frozenset, type({}.keys())),
}


def check_settings() -> Iterator[Finding]:
    defaults = {name: value for name, value in runpy.run_path(gs.__file__).items() if not name.startswith("_")}
    problems = [*_misspelt(defaults), *_mistyped(defaults), *_worker_command()]
    for name in settings_files.missing_files:
        yield warning(f"{name} does not exist, so the defaults apply.", "Go to your setup's folder, or run: sis init")
    yield from problems
    if not problems and not settings_files.missing_files:
        yield ok("The settings load, and their names and types are right.")
    if gs.ENVIRONMENT_SETTINGS:
        yield ok(f"These variables override settings: {', '.join(sorted(gs.ENVIRONMENT_SETTINGS))}.")


def _misspelt(defaults: dict[str, Any]) -> Iterator[Finding]:
    """Recipes have settings of their own, so only a name close to one of ours is suspect."""
    known = {name.lower(): name for name, value in defaults.items() if name.isupper() or callable(value)}
    for name, value in sorted(vars(gs).items()):
        is_own = getattr(value, "__module__", None) == gs.__name__ if callable(value) else name.isupper()
        if name not in defaults and is_own:
            for meant in difflib.get_close_matches(name.lower(), known, n=1, cutoff=_LIKELY_TYPO):
                yield warning(f"{name} is not a setting of Uphill.", f"Did you mean {known[meant]}?")


def _mistyped(defaults: dict[str, Any]) -> Iterator[Finding]:
    for name, default in defaults.items():
        value = getattr(gs, name, default)
        kind = next((kind for kind, types in _KINDS.items() if isinstance(default, types)), None)
        if kind is None or name in _EITHER_TYPE or not name.isupper():
            continue
        is_flag = isinstance(default, bool) and value in (0, 1, None)
        if not isinstance(value, _KINDS[kind]) and not is_flag:
            yield error(f"{name} is {value!r}.", f"Give {kind}.")


def _worker_command() -> Iterator[Finding]:
    command = gs.SIS_COMMAND.split() if isinstance(gs.SIS_COMMAND, str) else list(gs.SIS_COMMAND)
    if not command or shutil.which(command[0]) is None:
        text = f"SIS_COMMAND is {gs.SIS_COMMAND!r}, which cannot be started on this machine."
        yield warning(text, "Unless it exists on the nodes, correct it or leave it out.")


_MATTERS = (
    *("HF_*", "HUGGINGFACE_*", "TRANSFORMERS_*", "TORCH_*", "PYTORCH_*", "TRITON_*", "XLA_*", "JAX_*", "TF_*"),
    *("NCCL_*", "GLOO_*", "UCX_*", "FI_*", "OMPI_*", "CUDA_*", "CUDNN_*", "CUBLAS_*", "ROCM_*", "HIP_*"),
    *("LD_LIBRARY_PATH", "LD_PRELOAD", "PYTHONPATH", "WANDB_*", "MLFLOW_*", "AWS_*", "APPTAINER_*", "SINGULARITY_*"),
    *("HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "XDG_CACHE_HOME"),
    *("PYTHONHOME", "PYTHONUSERBASE", "EBPYTHONPREFIXES", "CONDA_PREFIX", "SLINGSHOT_*", "KRB5CCNAME"),
)
_PROGRAMS = ("python", "python3", "torchrun", "mpirun", "srun", "nvcc", "hipcc", "gcc", "apptainer", "singularity")


def check_environment(engine: EngineBase | None) -> Iterator[Finding]:
    modifier = environment.from_settings()
    if not modifier.cleanup_env:
        yield ok("CLEANUP_ENVIRONMENT is off, so tasks inherit every variable.")
        return
    try:
        cleaned = modifier.applied_to(os.environ, {})
    except UserError as problem:
        yield error(str(problem), "It is in DEFAULT_ENVIRONMENT_SET.")
        return
    by_engines = _set_by_all(engine)
    lost = os.environ.keys() - cleaned.keys() - by_engines - masking.passed_names
    missed = sorted(name for name in lost if any(fnmatch.fnmatchcase(name.upper(), one) for one in _MATTERS))
    dropped = [name for name in missed if not masking.looks_secret(name)]
    if secrets := [name for name in missed if name not in dropped]:
        yield warning(
            f"Tasks will not see these secrets of your shell: {', '.join(secrets)}.",
            f'Give each to the jobs that need it, as in job.pass_env("{secrets[0]}").',
        )
    programs = [] if "PATH" in by_engines else _found_elsewhere(cleaned.get("PATH", os.defpath))
    texts, lines = [], []
    if dropped:
        texts.append(f"Tasks will not see these variables of your shell: {', '.join(dropped)}.")
        lines.append(f"DEFAULT_ENVIRONMENT_KEEP |= {{{str(dropped)[1:-1]}}}")
    if programs:
        texts.append(f"Tasks get another PATH, which does not lead to your shell's {', '.join(programs)}.")
        lines.append("DEFAULT_ENVIRONMENT_SET['PATH'] = '$PATH'")
    if texts:
        yield warning(" ".join(texts), f"Keep what they need, in settings.py: {'; '.join(lines)}")
    elif not secrets:
        yield ok("The clean-up of the environment drops no variable that is known to matter.")


def _found_elsewhere(path: str) -> list[str]:
    """The programs of this shell that a task with that PATH would lack, or have in another version."""

    def folder(program: str, path: str | None) -> str | None:
        found = shutil.which(program, path=path)
        return found and os.path.realpath(os.path.dirname(found))  # a venv's python is a link to the system's

    return [program for program in _PROGRAMS if folder(program, None) not in (None, folder(program, path))]


def _set_by_all(engine: EngineBase | None) -> set[str]:
    names = [] if engine is None else [set(backend.env) for backend in backends_of(engine)]
    return set.intersection(*names) if names else set()


_LITTLE_SPACE = 1024**3
_FEW_INODES = 10_000
_NOTABLE_SKEW_S = 30
_ONE_HOST = ("btrfs", "ext2", "ext3", "ext4", "overlay", "tmpfs", "xfs", "zfs")
_MOVE = "Make work a link to a folder on another filesystem."


def check_filesystem(engine: EngineBase | None) -> Iterator[Finding]:
    work = os.path.normpath(work_dir_path())
    if os.path.islink(work) and not os.path.exists(work):
        yield error(f"{work} is a link to {os.readlink(work)}, which does not exist.", "Mount it, or create it.")
        return
    place = work
    while not os.path.exists(place):
        place = os.path.dirname(place)
    try:
        with tempfile.TemporaryDirectory(prefix=".doctor.", dir=place) as scratch:
            problems = list(_try_out(scratch, place))
    except OSError as failure:
        yield error(f"{place} cannot be written: {failure.strerror}.", "Check its permissions and your quota.")
        return
    kind = _kind_of_filesystem(place)
    yield from problems or [ok(f"{place} ({kind}) can be written, and has hard and symbolic links.")]
    yield from _room(place)
    if kind in _ONE_HOST and engine is not None and any(backend.is_remote for backend in backends_of(engine)):
        yield warning(
            f"{place} is on a disk of this machine ({kind}), but tasks run on others.",
            "Unless it is exported under the same path, move the setup to a shared filesystem.",
        )


def _try_out(scratch: str, place: str) -> Iterator[Finding]:
    file = os.path.join(scratch, "file")
    before = time.time()
    with open(file, "w") as probe:
        probe.write("probe\n")
    for link, name, use in ((os.link, "hard", "lets one worker claim a task"), (os.symlink, "symbolic", "links jobs")):
        try:
            link(file, os.path.join(scratch, name))
        except OSError as failure:
            yield error(f"{place} has no {name} links ({failure.strerror}), with which Uphill {use}.", _MOVE)
    written = os.stat(file).st_mtime
    skew_s = max(before - written, written - time.time())
    if skew_s > _NOTABLE_SKEW_S:
        text = f"The file server's clock is {skew_s:.0f} s off, so the ages of files are misjudged."
        yield warning(text, "Ask your administrator to synchronise the clocks.")


def _room(place: str) -> Iterator[Finding]:
    free, inodes = shutil.disk_usage(place).free, os.statvfs(place)
    if free < _LITTLE_SPACE:
        yield warning(f"Only {readable_size(free)} are free.", f"See what can go: {sis_command('gc')}")
    elif inodes.f_files and inodes.f_favail < _FEW_INODES:
        yield warning(f"Only {inodes.f_favail} more files can be created.", f"See what can go: {sis_command('gc')}")
    else:
        yield ok(f"{readable_size(free)} are free, quotas aside.")


def _kind_of_filesystem(place: str) -> str:
    real = os.path.realpath(place)
    mounts = {one.mountpoint: one.fstype for one in psutil.disk_partitions(all=True)}
    above = [point for point in mounts if os.path.isabs(point) and os.path.commonpath([real, point]) == point]
    return mounts[max(above, key=len)] if above else "unknown"


def check_engines(engine: EngineBase) -> Iterator[Finding]:
    if isinstance(engine, EngineSelector) and "short" not in engine.engines:
        yield error(
            "The EngineSelector has no engine 'short', which mini tasks need.", "Add a LocalEngine by that name."
        )
    for backend in backends_of(engine):
        try:
            yield from backend.check()
        except UserError as problem:  # the other engines are still worth a look
            yield error(str(problem), "")
