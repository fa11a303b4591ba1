"""Makes a framework's Trainer take the callback and the job's checkpoint. Neither has an extension point for that."""

import functools
import importlib
import inspect
from typing import Any

_METHODS = {"hf": "train", "lightning": "fit"}


def attach(framework: str, trainer_class: Any) -> None:
    original = getattr(trainer_class, _METHODS[framework])

    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        # Only now is the framework sure to be imported to the end.
        module = importlib.import_module(f"{__package__}.{framework}")
        return module.run(original, inspect.signature(original).bind(*args, **kwargs))

    setattr(trainer_class, _METHODS[framework], method)
