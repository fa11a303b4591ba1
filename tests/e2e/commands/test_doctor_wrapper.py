"""`sis doctor` tries whether SIGTERM gets through worker_wrapper and SIS_COMMAND."""

import json

import pytest
from support.harness import SIS

SLURM = """
def engine():
    from sisyphus.engines import SlurmEngine
    return SlurmEngine({"cpu": 1, "mem": 1, "time": 1})
"""


def findings(setup, wrapped, engine=SLURM):
    setup.settings(f"{engine}\ndef worker_wrapper(job, task_name, call):\n    return {wrapped}" if wrapped else engine)
    for command in ("sinfo", "sbatch", "sacct"):  # the engine's own check is not the subject
        setup.write(f"bin/{command}", "#!/bin/sh\n").chmod(0o755)
    output = setup.sis("doctor", "--json", status=None, env={"PATH": f"{setup / 'bin'}:/usr/bin:/bin"})
    checks = json.loads(output[output.index("{") :])["checks"]
    return [(check["level"], check["text"]) for check in checks if check["area"] == "Signals"]


def shell(script):
    return f"['sh', '-c', {script!r}, 'sh', *call]"


@pytest.mark.parametrize(
    ("wrapped", "level", "text"),
    [
        (shell('exec "$@"'), "ok", "passes SIGTERM on"),
        (shell('trap "kill \\$!" TERM; "$@" & wait; wait'), "ok", "passes SIGTERM on"),
        (shell('"$@"; echo done'), "warning", "does not pass SIGTERM on"),
        (shell('trap "kill \\$!" TERM; "$@" & wait'), "warning", "ends without waiting"),
        (shell("echo no such module; exit 1"), "warning", "could not be tried on this machine: no such module"),
        ("['/no/runtime', *call]", "warning", "could not be tried on this machine: /no/runtime"),
        ("[job.image, *call]", "warning", "could not be tried on this machine: it raised AttributeError"),
        ("['sh', *call] if task_name == 'train' else call", "warning", "was not tried, because it left"),
    ],
    ids=["exec", "forwards", "swallows", "leaves", "fails", "missing", "raises", "selective"],
)
def test_a_wrapper_is_judged_by_what_it_does_with_term_and_nothing_is_left(setup, wrapped, level, text):
    ((found_level, found_text),) = findings(setup, wrapped)
    assert found_level == level and text in found_text
    assert not setup.processes() and not list(setup.path.glob(".uphill-probe*"))


def test_nothing_is_tried_without_a_wrapper_or_without_slurm(setup):
    assert findings(setup, None) == []
    assert findings(setup, shell('"$@"; echo done'), engine="") == []


@pytest.mark.parametrize(
    ("script", "level", "text"), [('exec "$@"', "ok", "passes"), ('"$@"; echo done', "warning", "does not pass")]
)
def test_a_script_in_sis_command_is_tried_too(setup, script, level, text):
    setup.write("w.sh", f"#!/bin/sh\n{script}\n").chmod(0o755)
    ((found_level, found_text),) = findings(setup, None, f"{SLURM}\nSIS_COMMAND = ['./w.sh', {str(SIS)!r}]")
    assert found_level == level and found_text.startswith(f"SIS_COMMAND {text} SIGTERM on")
    assert not setup.processes() and not list(setup.path.glob(".uphill-probe*"))
