"""What a rank runs for `framework=`: the unchanged script, with the callback added once it imports its Trainer.

It is run as a file, by a Python that need not have Uphill installed, and that may be too old for it.
"""

from __future__ import annotations

import importlib
import importlib.util
import os
import runpy
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_SETTINGS = "SIS_GLOBAL_SETTINGS_FILE"
_TRAINERS = {
    "hf": ("transformers.trainer",),
    "lightning": ("lightning.pytorch", "pytorch_lightning"),
}


class _Watcher:
    """Looks for the Trainer after imports. To import it earlier would defeat the variables that a script sets first."""

    def __init__(self, framework: str) -> None:
        self._framework = framework
        self._awaited = set(_TRAINERS[framework])
        self._importing: list[str] = []

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        # Behind any import of the script's, a standby may hand over the Trainer without another being made.
        may_bring_it = name in self._awaited or ("." not in name and not self._importing)
        will_load = sys._getframe(2).f_code.co_name == "_find_and_load_unlocked"  # and does not only ask if it exists
        if self._awaited and may_bring_it and will_load and name not in self._importing:
            return ModuleSpec(name, self)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        """Python makes an empty one, and then takes what `exec_module` has left in `sys.modules`."""

    def exec_module(self, module: ModuleType) -> None:
        del sys.modules[module.__name__]
        self._importing.append(module.__name__)
        try:
            __import__(module.__name__)
            self.look()
        finally:
            self._importing.remove(module.__name__)

    def look(self) -> None:
        for name in list(self._awaited):
            if trainer := getattr(sys.modules.get(name), "Trainer", None):
                self._awaited.remove(name)
                importlib.import_module("sisyphus.training.frameworks.trainers").attach(self._framework, trainer)


def _import_uphill() -> None:
    """The worker's own, without the libraries that lie beside it, and without running a settings.py."""
    folder = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    spec = importlib.util.spec_from_file_location("sisyphus", f"{folder}/__init__.py")
    assert spec is not None and spec.loader is not None
    sys.modules["sisyphus"] = importlib.util.module_from_spec(spec)
    settings, os.environ[_SETTINGS] = os.environ.get(_SETTINGS), ""
    spec.loader.exec_module(sys.modules["sisyphus"])
    del os.environ[_SETTINGS]
    if settings is not None:
        os.environ[_SETTINGS] = settings


def main(framework: str, *words: str) -> None:
    if sys.version_info < (3, 10):  # noqa: UP036
        sys.exit(f'framework="{framework}" needs Python 3.10 or later, but {sys.executable} is older. Use a newer one.')
    is_module = words[0] == "-m"
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(words[0]))
    _import_uphill()
    from sisyphus.training.frameworks import course

    watcher = _Watcher(framework)
    sys.meta_path.insert(0, watcher)
    watcher.look()
    sys.argv[:] = words[is_module:]
    try:
        if is_module:
            runpy.run_module(words[1], run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(words[0], run_name="__main__")
    except SystemExit as end:
        if end.code not in (0, None):
            raise
    course.conclude(framework)


if __name__ == "__main__":
    main(*sys.argv[1:])
