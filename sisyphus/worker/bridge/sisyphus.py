"""Imported, it puts the real package in its own place. As a script, it is a task's process.

Any Python may read this file, so it uses no new syntax.
"""

import importlib.util
import os
import sys

if sys.version_info < (3, 10):  # noqa: UP036
    raise ImportError("Uphill needs Python 3.10 or later, but " + sys.executable + " is older. Name a newer one.")

if __name__ == "sisyphus":
    _package = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    _spec = importlib.util.spec_from_file_location("sisyphus", os.path.join(_package, "__init__.py"))
    assert _spec is not None and _spec.loader is not None
    sys.modules["sisyphus"] = importlib.util.module_from_spec(_spec)
    _spec.loader.exec_module(sys.modules["sisyphus"])
elif __name__ == "__main__":
    from sisyphus.worker.other_python import main

    main()
