"""Which GPUs a process sees, and the variables that say so.

NVIDIA's driver reads only CUDA's. AMD's first keeps the GPUs in ROCR's, and numbers them anew. Of those it takes the
ones in HIP's, or without that, in CUDA's.
"""

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path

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


def count(env: Mapping[str, str]) -> int:
    """How many a process with these variables sees."""
    ids = visible(env)
    return installed() if ids is None else sum(gpu != "-1" for gpu in ids)


def installed(root: Path = Path("/")) -> int:
    """How many this machine has: NVIDIA's, or else AMD's."""
    nvidia = len(list(root.glob("dev/nvidia[0-9]*")))
    if nvidia or not (root / "dev/kfd").exists():
        return nvidia
    # /dev/dri would not do: it also has other makers' cards, and several entries for a GPU that can be partitioned.
    amd = 0
    for node in root.glob("sys/class/kfd/kfd/topology/nodes/*"):
        with contextlib.suppress(OSError):  # a control group may deny the GPU
            amd += (node / "gpu_id").read_text().strip() != "0"  # a CPU has 0
    return amd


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
