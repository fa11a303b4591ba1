"""The table of engines and capabilities in docs/engines/engines.md. Run this file to write it anew."""

import re
from pathlib import Path

from sisyphus import engines
from sisyphus.backend.requirements import CAPABILITIES
from sisyphus.engine import EngineBase

PAGE = Path(__file__).parents[2] / "docs" / "engines" / "engines.md"
PLACE = re.compile(r"(?<=capability_table.py` -->\n).*?(?=<!-- end -->)", re.DOTALL)

OURS = [getattr(engines, name) for name in engines.__all__ if name.endswith("Engine")]
ENGINES = sorted(OURS, key=lambda engine: (len(engine._sis_capabilities), engine.__name__))


def table():
    rows = [["Name", "The engine can", *(f"`{engine.__name__}`" for engine in ENGINES), "your own"]]
    for name, ability in CAPABILITIES.items():
        marks = ["yes" * (name in engine._sis_capabilities) for engine in (*ENGINES, EngineBase)]
        rows.append([f"`{name}`", ability, *marks])
    head, *body = (f"| {' | '.join(row)} |\n" for row in rows)
    return "".join(["\n", head, "|---" * len(rows[0]) + "|\n", *body, "\n"])


if __name__ == "__main__":
    PAGE.write_text(PLACE.sub(lambda _: table(), PAGE.read_text()))
