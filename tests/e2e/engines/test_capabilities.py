"""Each engine refuses by name what it lacks, and the manual's table says what that is."""

import pytest
from support.capability_table import OFFERED, PAGE, PLACE, table

from sisyphus import engines
from sisyphus.backend.values import CAPABILITIES

# No engine is started, so nothing connects to these.
ARGUMENTS = {"HostsEngine": "hosts=['localhost']", "RayEngine": "'127.0.0.1:1'"}
BY_REQUIREMENT = {
    "nodes": {"nodes": 2},
    "spare_nodes": {"spare_nodes": 1},
    "multi_node_slots": {"multi_node_slots": 2},
    "container_image": {"image": "registry.example#image"},
}
RECIPE = """
class Needy(Job):
    def __init__(self, need, rqmt):
        self.need, self.rqmt = need, rqmt

    def tasks(self):
        task = Task("run", rqmt=self.rqmt)
        task._needs = () if self.rqmt else [self.need]
        yield task

    def run(self):
        pass
"""


def test_the_manuals_table_is_what_the_engines_declare():
    assert set(OFFERED) == {name for name in engines.__all__ if name.endswith("Engine")}
    assert PLACE.findall(PAGE.read_text()) == [table()], "Run: python tests/support/capability_table.py"


@pytest.mark.parametrize("name", [name for name in OFFERED if OFFERED[name] != set(CAPABILITIES)])
def test_an_engine_refuses_by_name_what_it_lacks(setup, name):
    lacking = [need for need in CAPABILITIES if need not in OFFERED[name]]
    setup.settings(
        f"def engine():\n    from sisyphus import engines\n    return engines.{name}({ARGUMENTS.get(name, '')})"
    )
    setup.recipe(RECIPE)
    output = setup.python(f"""
        from sisyphus import tk
        from sisyphus.base.errors import UserError
        from sisyphus.attempts.intents import announce
        from lab import Needy

        for need in {lacking}:
            try:
                announce(tk.cached_engine(), Needy(need, {BY_REQUIREMENT}.get(need))._sis_tasks()[0], [1], set_up=True)
            except UserError as refusal:
                print(refusal)
    """)
    refusals = [line for line in output.splitlines() if "is refused" in line]
    assert len(refusals) == len(lacking), output
    for need, refusal in zip(lacking, refusals, strict=True):
        assert f"it needs {need}" in refusal and f"but {name} cannot {CAPABILITIES[need]}" in refusal
    assert not list(setup.path.glob("work/**/intent.*"))
