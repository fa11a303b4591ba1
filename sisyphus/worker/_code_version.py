"""Which commit of the recipes an attempt runs."""

import os
import subprocess

from sisyphus import _recipe_finder
from sisyphus import global_settings as gs
from sisyphus.store._job_folder import work_dir_path

_TIMEOUT_S = 5


def recipes_commit(job_folder: str) -> str | None:
    """Of the repository that holds the job's package, since labs keep one for each; else of the setup."""
    package = os.path.relpath(job_folder, work_dir_path()).partition("/")[0]
    roots = _recipe_finder.folders_for(package)
    folder = next(filter(os.path.isdir, [*(os.path.join(root, package) for root in roots), *roots, gs.BASE_DIR]))
    command = ["git", "--no-optional-locks", "-C", folder, "status", "--porcelain=v2", "--branch", "-uno"]
    try:
        lines = subprocess.run(command, capture_output=True, timeout=_TIMEOUT_S, check=True).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return None
    commit = lines[0].split()[-1].decode()[:12]
    return f"{commit} (dirty)" if any(not line.startswith(b"#") for line in lines) else commit
