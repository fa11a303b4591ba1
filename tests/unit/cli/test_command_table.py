"""A command's module is imported only when the command is chosen."""

import subprocess
import sys

import pytest

PARSE = """
import sys
from sisyphus.cli.main import build_parser
build_parser(loaded=()).parse_args(sys.argv[1:])
print(*sys.modules)
"""


@pytest.mark.parametrize(("words", "chosen"), [([], set()), (["worker", "work/Job.a", "plan"], {"worker"})])
def test_no_other_command_is_imported(words, chosen, tmp_path):
    modules = subprocess.check_output([sys.executable, "-c", PARSE, *words], cwd=tmp_path, text=True).split()
    ours = {name.removeprefix("sisyphus.cli.") for name in modules if name.startswith("sisyphus.cli.")}
    assert ours == {"main", "command", "streams", *chosen}
    assert not {"rich", "sisyphus.manager", "sisyphus.views"} & set(modules)
