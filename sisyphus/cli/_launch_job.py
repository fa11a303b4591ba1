"""Turns the options of `sis launch` into an engine and a job."""

import argparse
import logging
import os
import re
from typing import Any

from sisyphus import _gpus, _job_setup, _settings, _units
from sisyphus import global_settings as gs
from sisyphus._errors import BadValue, UserError
from sisyphus._hashed_file import hashed_path
from sisyphus.cli import _launch_settings
from sisyphus.engine import EngineBase, _process_engine, _Refused
from sisyphus.engines import HostsEngine, LocalEngine
from sisyphus.jobs import Recovery, TrainingJob
from sisyphus.store._records import Rqmt

_NAME = re.compile(r"\w[\w.=+,@-]*(/\w[\w.=+,@-]*)*")
_NAME_VARIABLE = "UPHILL_LAUNCH_NAME"
_FOR_TRAININGS = ("NCCL_*", "GLOO_*", "TORCH_*", "PYTORCH_*", "HF_*", "WANDB_*")


def chosen_engine(options: argparse.Namespace) -> EngineBase:
    """Without a settings file it acts as torchrun would: on all of this machine, and with the shell's variables."""
    named = filter(None, os.environ.get(_settings.FILES_VARIABLE, "settings.py").split(":"))
    files = [name for name in named if name not in _settings.missing_files]
    if not files and "SIS_CLEANUP_ENVIRONMENT" not in os.environ:
        gs.CLEANUP_ENVIRONMENT = False
    if options.hostfile is not None:
        files.append(_launch_settings.__file__)
        hosts = HostsEngine(
            options.hostfile, options.runner or "ssh", runner_args=options.runner_args, export=_FOR_TRAININGS
        )
        gs.engine = lambda: hosts
    elif options.runner or options.runner_args:
        raise UserError("--runner and --runner-args say how to reach the hosts of --hostfile. Give that as well.")
    elif not files:
        workers = options.nodes + options.spare_nodes
        cpus = max(os.cpu_count() or 1, workers * (options.cpu or options.procs_per_node))
        gs.engine = lambda: LocalEngine(cpus=cpus, gpus=_gpus.count(os.environ))
    os.environ[_settings.FILES_VARIABLE] = ":".join(files)
    return _process_engine()


def training_job(options: argparse.Namespace, engine: EngineBase) -> TrainingJob:
    if options.name is not None and not _NAME.fullmatch(options.name):
        raise UserError(f"--name {options.name!r} cannot be a file's name. Use letters, digits and - _ . /")
    if not options.module and not os.path.isfile(options.script):
        raise UserError(f"There is no script {options.script} in {os.getcwd()}. For a module, put -m before its name.")
    env, script = dict(options.env), os.path.normpath(options.script)
    job = TrainingJob(
        None if options.module else script if options.name else hashed_path(script),
        options.args,
        module=options.script if options.module else None,
        nodes=options.nodes,
        procs_per_node=options.procs_per_node,
        launcher=options.launcher,
        launcher_args=options.launcher_args,
        python=options.python,
        env=env if options.name else None,
        hashed_env={_NAME_VARIABLE: options.name} if options.name else env,
        spare_nodes=options.spare_nodes,
        recover=_recovery(options),
        debug=options.debug,
    )
    job._sis_origin = _job_setup.LAUNCH_ORIGIN
    job.rqmt |= _rqmt(options)
    if "gpu" not in job.rqmt:
        job.rqmt["gpu"] = _default_gpus(job, engine._sis_route(job.rqmt)[1], options)
    job._cwd = os.getcwd()
    return job if options.name is None else job.add_alias(options.name)


def _recovery(options: argparse.Namespace) -> Recovery | None:
    given = {"mode": options.recover, "retries": options.retries, "hang_timeout": options.hang_timeout}
    given = {name: value for name, value in given.items() if value is not None}
    try:
        return Recovery(**given) if given else None
    except BadValue as error:  # its traceback would show only the dataclass's generated code
        raise UserError(str(error)) from None


def _rqmt(options: argparse.Namespace) -> Rqmt:
    flags = {key: getattr(options, key) for key in ("cpu", "gpu", "gpu_mem", "mem", "time", "partition", "image")}
    rqmt: dict[str, Any] = {key: _settings._literal_or_text(text) for key, text in options.rqmt}
    if own_flag := next((key for key in ("nodes", "spare_nodes") if key in rqmt), None):
        raise UserError(f"--rqmt cannot set {own_flag}. Use --{own_flag.replace('_', '-')}.")
    rqmt |= {key: value for key, value in flags.items() if value is not None}
    return _units.normalised(rqmt)


def _default_gpus(job: TrainingJob, engine: EngineBase, options: argparse.Namespace) -> int:
    procs, most = job.procs_per_node, engine.gpus_per_node(job.nodes + options.spare_nodes)
    if 0 < most < procs:
        remedy = "Choose with --gpu N" + ", or give the hosts more slots" * (options.hostfile is not None)
        logging.warning("The ranks get no GPU: there are %d on a node, but the engine has %d. %s.", procs, most, remedy)
    if procs <= most and "partition" in job.rqmt:
        task = next(job.tasks())
        task._bind(job)
        one_gpu = {"partition": job.rqmt["partition"], "gpu": 1}
        try:
            engine._sis_fit(task, one_gpu, one_gpu)
        except _Refused:
            return 0
    return procs if procs <= most else 0
