"""The variables that say which GPUs a process sees.

NVIDIA's driver reads only CUDA's. AMD's first keeps the GPUs in ROCR's, and numbers them anew. Of those it takes the
ones in HIP's, or without that, in CUDA's.
"""

from collections.abc import Mapping, Sequence

CUDA, HIP, ROCR = VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


def share(env: Mapping[str, str]) -> dict[str, str]:
    """Those that are set. An empty one hides all GPUs."""
    return {name: env[name] for name in VARIABLES if name in env}


def visible(env: Mapping[str, str]) -> list[str] | None:
    """The ids from which `showing` may choose. None if nothing limits them."""
    for name in (HIP, CUDA):
        if name in env:
            return split(env[name])
    return [str(index) for index in range(len(split(env[ROCR])))] if ROCR in env else None


def showing(ids: Sequence[str], env: Mapping[str, str]) -> dict[str, str]:
    """What to add to `env` so that a process sees just these."""
    # Beside ROCR's, torch counts by HIP's and overlooks CUDA's.
    names = [CUDA, HIP] if HIP in env or ROCR in env else [CUDA]
    return dict.fromkeys(names, ",".join(ids))


def on_host(gpu: str, env: Mapping[str, str]) -> str:
    """The id that one of `visible(env)` has where nothing is hidden."""
    outer = split(env.get(ROCR, ""))
    is_renumbered = outer != visible(env)  # Slurm may write one list into every vendor's variable
    return outer[int(gpu)] if is_renumbered and gpu.isdecimal() and int(gpu) < len(outer) else gpu


def outside_rocr(ids: Sequence[str], env: Mapping[str, str]) -> list[str]:
    """Those that lie beyond ROCR's list once that is numbered anew."""
    if ROCR not in env:
        return []
    count, shown = len(split(env[ROCR])), visible(env) or ()  # on NVIDIA, Slurm's list in CUDA's is what counts
    return [gpu for gpu in ids if gpu.isdecimal() and int(gpu) >= count and gpu not in shown]


def split(ids: str) -> list[str]:
    return [gpu.strip() for gpu in ids.split(",") if gpu.strip()]
