"""Names the variables of this shell that matter to a task and would not reach it. Values may be secrets."""

import fnmatch
import os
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
)


def check(engine: EngineBase | None) -> Iterator[Finding]:
    modifier = _environment.from_settings()
    if not modifier.cleanup_env:
        yield ok("CLEANUP_ENVIRONMENT is off, so tasks inherit every variable.")
        return
    try:
        passed = modifier.applied_to(os.environ, {}).keys() | _set_by_all(engine)
    except UserError as problem:
        yield error(str(problem), "It is in DEFAULT_ENVIRONMENT_SET.")
        return
    lost = os.environ.keys() - passed
    dropped = sorted(name for name in lost if any(fnmatch.fnmatchcase(name.upper(), one) for one in _MATTERS))
    if dropped:
        yield warning(
            f"Tasks will not see these variables of your shell: {', '.join(dropped)}.",
            f"Keep those that they need, in settings.py: DEFAULT_ENVIRONMENT_KEEP |= {{{str(dropped)[1:-1]}}}",
        )
    else:
        yield ok("The clean-up of the environment drops no variable that is known to matter.")


def _set_by_all(engine: EngineBase | None) -> set[str]:
    members = () if engine is None else engine._sis_members().values()
    names = [set(getattr(member, "_env", ())) for member in members]
    return set.intersection(*names) if names else set()
