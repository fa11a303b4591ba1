"""Objects that another process can rebuild from plain data, without running the user's code that made them."""

import functools
import json
import pkgutil
from typing import Any


class Portable:
    """A backend that derives from this lets its tasks have resident supervisors."""

    def facts(self) -> list[Any]:
        """All that a supervisor's copy needs, as JSON's types."""
        return []

    @classmethod
    def from_facts(cls, *facts: Any) -> Any:
        return cls(*facts)


def describe(value: object) -> str | None:
    """None for a site's subclass too, which only its own code could rebuild."""
    kind = type(value)
    if not isinstance(value, Portable) or not kind.__module__.startswith("sisyphus.engines."):
        return None
    return json.dumps([f"{kind.__module__}:{kind.__qualname__}", value.facts()])


@functools.lru_cache(maxsize=1)
def rebuild(description: str) -> Any:
    name, facts = json.loads(description)
    return pkgutil.resolve_name(name).from_facts(*facts)
