"""Names the variables of this shell that matter to a task and would not reach it. Values may be secrets."""

import fnmatch
import os
import shutil
from collections.abc import Iterator

from sisyphus import _environment
from sisyphus._doctor._findings import Finding, error, ok, warning
from sisyphus._errors import UserError
from sisyphus.engine import EngineBase

_MATTERS = (
    *("HF_*", "HUGGINGFACE_*", "TRANSFORMERS_*", "TORCH_*", "PYTORCH_*", "TRITON_*", "XLA_*", "JAX_*", "TF_*"),
    *("NCCL_*", "GLOO_*", "UCX_*", "FI_*", "OMPI_*", "CUDA_*", "CUDNN_*", "CUBLAS_*", "ROCM_*", "HIP_*"),
    *("LD_LIBRARY_PATH", "LD_PRELOAD", "PYTHONPATH", "WANDB_*", "MLFLOW_*", "AWS_*", "APPTAINER_*", "SINGULARITY_*"),
    *("HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "XDG_CACHE_HOME"),
    *("PYTHONHOME", "PYTHONUSERBASE", "EBPYTHONPREFIXES", "CONDA_PREFIX", "SLINGSHOT_*", "KRB5CCNAME"),
)
_PROGRAMS = ("python", "python3", "torchrun", "mpirun", "srun", "nvcc", "hipcc", "gcc", "apptainer", "singularity")


def check(engine: EngineBase | None) -> Iterator[Finding]:
    modifier = _environment.from_settings()
    if not modifier.cleanup_env:
        yield ok("CLEANUP_ENVIRONMENT is off, so tasks inherit every variable.")
        return
    try:
        cleaned = modifier.applied_to(os.environ, {})
    except UserError as problem:
        yield error(str(problem), "It is in DEFAULT_ENVIRONMENT_SET.")
        return
    by_engines = _set_by_all(engine)
    lost = os.environ.keys() - cleaned.keys() - by_engines
    dropped = sorted(name for name in lost if any(fnmatch.fnmatchcase(name.upper(), one) for one in _MATTERS))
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
    else:
        yield ok("The clean-up of the environment drops no variable that is known to matter.")


def _found_elsewhere(path: str) -> list[str]:
    """The programs of this shell that a task with that PATH would lack, or have in another version."""

    def folder(program: str, path: str | None) -> str | None:
        found = shutil.which(program, path=path)
        return found and os.path.realpath(os.path.dirname(found))  # a venv's python is a link to the system's

    return [program for program in _PROGRAMS if folder(program, None) not in (None, folder(program, path))]


def _set_by_all(engine: EngineBase | None) -> set[str]:
    members = () if engine is None else engine._sis_members().values()
    names = [set(getattr(member, "_env", ())) for member in members]
    return set.intersection(*names) if names else set()
