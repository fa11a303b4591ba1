"""What this process is. Recipes imitate a worker by setting `tk._sis_running_in_worker`, so the flag lives there."""

import importlib
import sys


def in_worker() -> bool:
    return bool(getattr(sys.modules.get("sisyphus.toolkit"), "_sis_running_in_worker", False))


def in_manager() -> bool:
    return bool(getattr(sys.modules.get("sisyphus.toolkit"), "_sis_running_in_manager", False))


def become(role: str) -> None:
    setattr(importlib.import_module("sisyphus.toolkit"), f"_sis_running_in_{role}", True)
