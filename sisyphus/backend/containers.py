"""Runs a worker, or one command of a library job, in a container image."""

from __future__ import annotations

import contextlib
import glob
import os
import re
import shlex
import shutil
import sys
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from sisyphus import global_settings as gs
from sisyphus.backend.adapter import active_node
from sisyphus.base import visible_gpus
from sisyphus.base.errors import BadValue, UserError
from sisyphus.base.invocation import PACKAGE_FOLDER
from sisyphus.base.process import host_name
from sisyphus.base.settings_files import work_dir_path
from sisyphus.store.job_folder import folder_of
from sisyphus.store.records import Rqmt
from sisyphus.task import job_of, needs_of

if TYPE_CHECKING:
    from sisyphus.job import Job
    from sisyphus.task import Task

OWN_CONTAINERS = "own_containers"  # in `task._needs`: the job wraps its commands itself, and its worker stays outside
PID_FILE_VARIABLE = "UPHILL_PID_FILE"  # where a command in a step of its own tells the supervisor its pid

_INSIDE = "UPHILL_IMAGE"
_SEARCH_PATH = os.environ.get("PATH", os.defpath)  # from before a task's environment is cleaned
_SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_URI = re.compile(r"[a-z][a-z-]*://.+")
_SLURMS_FORM = re.compile(r".+\.(sqsh|squashfs)|[^/#]+#.+")
_IMAGES_OWN = re.compile(r"/|/usr(/local)?|(/usr(/local)?)?/(s?bin|lib(64)?)(/.*)?")  # a bind would hide it
_DEFINITION = re.compile(r"^\s*(?:export\s+)?([A-Za-z_]\w*)=", re.MULTILINE)


def checked(rqmt: Rqmt, has_gateway: bool) -> Rqmt:
    """Before submission: the request with its images settled. A job with several names the others in `images`."""
    if not rqmt.get("image") and not rqmt.get("images"):
        return rqmt
    rqmt = rqmt | {"image": resolved(rqmt["image"])} if rqmt.get("image") else dict(rqmt)
    if rqmt.get("images"):
        rqmt["images"] = sorted(set(map(resolved, rqmt["images"])))
    for image in images_in(rqmt):
        if os.path.isabs(image) and not os.path.exists(image):
            raise BadValue(
                f"its image {image} does not exist. Build it, or correct "
                f"{'CONTAINER_IMAGE' if gs.CONTAINER_IMAGE else 'its name'}. One in a registry starts with docker://."
            )
        if not needs_slurm(image) and not has_gateway:  # behind one, only the cluster needs it
            _required_runtime(image)
    return rqmt


def worker_mounts(task: Task, rqmt: Mapping[str, Any]) -> list[str] | None:
    """None unless the backend itself is to start the worker in the image."""
    if OWN_CONTAINERS not in needs_of(task) and needs_slurm(rqmt.get("image") or ""):
        return _binds(job_of(task))
    return None


def resolved(image: Any) -> str:
    """After the setting that overrides it, and absolute if it is a file."""
    image = gs.CONTAINER_IMAGE or image
    name = os.fspath(image) if isinstance(image, str | os.PathLike) else ""
    if not name or re.search(r"[\n\r\0]", name):
        raise BadValue(f"image={image!r} is not an image. Give the path of a file or folder, or docker://NAME.")
    is_remote = _URI.fullmatch(name) or ("#" in name and needs_slurm(name))
    return name if is_remote else os.path.normpath(os.path.join(gs.BASE_DIR, os.path.expanduser(name)))


def images_in(rqmt: Mapping[str, Any]) -> list[str]:
    return [image for image in (rqmt.get("image"), *(rqmt.get("images") or ())) if isinstance(image, str) and image]


def scheduler_images(rqmt: Mapping[str, Any]) -> list[str]:
    return [image for image in images_in(rqmt) if needs_slurm(image)]


def needs_slurm(image: str) -> bool:
    """Whether it is in a form that only Slurm's --container-image takes."""
    return _SLURMS_FORM.fullmatch(image) is not None and not _URI.fullmatch(image)


def worker_call(call: list[str], task: Task, rqmt: Mapping[str, Any]) -> list[str]:
    """The command that starts a worker, for a request that has been `checked`."""
    if not rqmt.get("image") or OWN_CONTAINERS in needs_of(task):
        return call
    marker = f"{_INSIDE}={rqmt['image']}"
    if needs_slurm(rqmt["image"]):
        return ["env", marker, *call]
    argv, path = _apptainer(_runtime() or _candidates()[0], rqmt["image"], bool(rqmt.get("gpu")), job_of(task))
    return ["env", f"PATH={path}", marker, *argv, *call]


def in_container(
    argv: Sequence[str],
    env: Mapping[str, str],
    image: Any,
    gpus: bool,
    *,
    job: Job | None = None,
    chosen: Collection[str] = (),
) -> tuple[list[str], dict[str, str]]:
    """In a task's process. The inputs of `job` are bound too, and the variables in `chosen` outrank the image's.

    Variables that a launcher adds in front of the returned command reach the inside as well.
    """
    if not image:
        return list(argv), dict(env)
    image = resolved(image)
    if needs_slurm(image):
        return _in_slurm_step(argv, env, image, job, chosen)
    runtime, path = _apptainer(_required_runtime(image), image, gpus, job)
    prefix = "SINGULARITYENV_" if os.path.basename(runtime[0]) == "singularity" else "APPTAINERENV_"
    insisted = {prefix + key: env[key] for key in chosen if key in env and key not in ("HOME", "CUDA_VISIBLE_DEVICES")}
    return ["env", f"PATH={path}", *runtime, *argv], {**env, **insisted}


def image_variables(env: Mapping[str, str]) -> dict[str, str]:
    """In a worker: those that its image defines, which a task's clean-up must leave alone."""
    if _INSIDE not in env:
        return {}
    names = {"PATH", "LD_LIBRARY_PATH"}
    for file in glob.glob("/.singularity.d/env/*.sh") or ["/etc/environment"]:
        with contextlib.suppress(OSError), open(file, errors="replace") as definitions:
            names.update(_DEFINITION.findall(definitions.read()))
    return {name: env[name] for name in sorted(names) if name in env}


def _in_slurm_step(
    argv: Sequence[str], env: Mapping[str, str], image: str, job: Job | None, chosen: Collection[str]
) -> tuple[list[str], dict[str, str]]:
    node = active_node()
    step = node.container_command(image, _binds(job), os.getcwd())
    program = step and shutil.which(step[0], path=_SEARCH_PATH)
    if not program:
        raise UserError(f"The image {image} needs Slurm's --container-image, but this is no Slurm job. Use a .sif.")
    # The image's own variables would win. The values travel under other names, since a command is logged.
    kept = {f"UPHILL_KEPT_{n}": key for n, key in enumerate(sorted({*chosen, *visible_gpus.VARIABLES} & env.keys()))}
    restore = " ".join(["exec env", *(f'{shlex.quote(key)}="${carrier}"' for carrier, key in kept.items()), '"$@"'])
    carried = {carrier: env[key] for carrier, key in kept.items()}
    carried[PID_FILE_VARIABLE] = os.devnull  # until run_processes names one
    script = f'echo $$ >"${PID_FILE_VARIABLE}"; {restore}'
    return [program, *step[1:], "sh", "-c", script, "sh", *argv], {**env, **carried, **node.launcher_variables()}


def _apptainer(command: list[str], image: str, gpus: bool, job: Job | None) -> tuple[list[str], str]:
    """The command up to the image, and the PATH on which it finds its helpers. That PATH does not get inside."""
    mounts = (f"--mount=type=bind,{_field('src', path)},{_field('dst', path)}" for path in _binds(job))
    # Without --no-eval a shell would expand what is in variables. --no-privs matters only to root.
    argv = [*command, "--no-eval", "--no-privs", *(["--nv"] if gpus else []), *mounts, image]
    return argv, ":".join(filter(None, [os.path.dirname(command[0]), _SYSTEM_PATH]))


def _field(key: str, path: str) -> str:
    return '"' + f"{key}={path}".replace('"', '""') + '"'


def _candidates() -> list[list[str]]:
    command = gs.CONTAINER_COMMAND
    if not command:
        return [["apptainer", "exec"], ["singularity", "exec"]]
    return [shlex.split(command) if isinstance(command, str) else list(map(str, command))]


def _runtime() -> list[str] | None:
    for command in _candidates():
        if program := shutil.which(command[0], path=_SEARCH_PATH):
            return [os.path.abspath(program), *command[1:]]
    return None


def _required_runtime(image: str) -> list[str]:
    if command := _runtime():
        return command
    raise BadValue(
        f"its image {image} needs {_candidates()[0][0]}, which is not installed on {host_name()}. "
        "Install Apptainer (conda-forge has it), or give its place in the setting CONTAINER_COMMAND."
    )


def _binds(job: Job | None) -> list[str]:
    """The setup, the Python that runs it, and the job's inputs: each under its own name, and where its links lead."""
    paths = [gs.BASE_DIR, work_dir_path(), *gs.IMPORT_PATHS, sys.prefix, sys.base_prefix, *filter(None, sys.path)]
    paths += [PACKAGE_FOLDER, f"{PACKAGE_FOLDER}/engines", f"{PACKAGE_FOLDER}/jobs"]
    if job is not None:
        paths += [folder_of(job).path, *(path.get_path() for path in job._sis_inputs)]
    extra = [gs.CONTAINER_BINDS] if isinstance(gs.CONTAINER_BINDS, str) else gs.CONTAINER_BINDS
    wanted = {form for path in paths for form in _forms(path) if not _IMAGES_OWN.fullmatch(form)}
    wanted |= {form for path in extra for form in _forms(path)}
    binds: list[str] = []
    for path in sorted(wanted, key=lambda path: path.split(os.sep)):
        if os.path.exists(path) and not (binds and path.startswith(binds[-1] + os.sep)):
            binds.append(path)
    return binds


def _forms(path: str) -> tuple[str, str]:
    absolute = os.path.normpath(os.path.join(gs.BASE_DIR, path))
    return absolute, os.path.realpath(absolute)
