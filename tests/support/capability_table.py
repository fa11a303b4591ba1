"""The table of engines and capabilities in docs/engines/engines.md. Run this file to write it anew."""

import re
from pathlib import Path

from sisyphus.backend.adapter import Adapter
from sisyphus.backend.values import CAPABILITIES
from sisyphus.engines.hosts.engine import HostsBackend
from sisyphus.engines.local.engine import LocalBackend
from sisyphus.engines.ray.engine import RayBackend
from sisyphus.engines.sge.engine import GridEngineBackend
from sisyphus.engines.slurm.engine import SlurmBackend

PAGE = Path(__file__).parents[2] / "docs" / "engines" / "engines.md"
PLACE = re.compile(r"(?<=capability_table.py` -->\n).*?(?=<!-- end -->)", re.DOTALL)

OFFERED = {
    "LocalEngine": LocalBackend.capabilities,
    "HostsEngine": HostsBackend.capabilities,
    "RayEngine": RayBackend.capabilities,
    "SonOfGridEngine": GridEngineBackend.capabilities,
    "SlurmEngine": SlurmBackend.capabilities,
}


def table():
    rows = [["Name", "The engine can", *(f"`{name}`" for name in OFFERED), "your `Backend`", "your `EngineBase`"]]
    for name, ability in CAPABILITIES.items():
        *ours, engine_base = ("yes" if name in offered else "" for offered in (*OFFERED.values(), Adapter.capabilities))
        rows.append([f"`{name}`", ability, *ours, "if declared", engine_base])
    head, *body = (f"| {' | '.join(row)} |\n" for row in rows)
    return "".join(["\n", head, "|---" * len(rows[0]) + "|\n", *body, "\n"])


if __name__ == "__main__":
    PAGE.write_text(PLACE.sub(lambda _: table(), PAGE.read_text()))
