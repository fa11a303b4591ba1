"""A real disk that is full or read-only: a small tmpfs, in a mount namespace that only the test's commands share."""

import contextlib
import re
import subprocess
from pathlib import Path

import pytest
from contracts.engine_contract import RECIPE
from support.harness import SIS, wait_until


class Disk:
    """Holds the jobs of the recipe `small`."""

    def __init__(self, setup, holder):
        self._enter = ["nsenter", f"--target={holder}", "--user", "--mount", "--preserve-credentials"]
        self._inside = setup / "work/small"
        self.path = Path(f"/proc/{holder}/root{self._inside}")
        setup.sis_command = [*self._enter, "env", f"--chdir={setup.path}", SIS]

    def lock(self):
        subprocess.run([*self._enter, "mount", "--bind", "-o", "ro", self._inside, self._inside], check=True)

    def unlock(self):
        subprocess.run([*self._enter, "umount", "--lazy", self._inside], check=True)

    def fill(self):
        with contextlib.suppress(OSError), open(self.path / "filler", "wb", buffering=0) as file:
            while True:
                file.write(bytes(4096))

    def free(self):
        (self.path / "filler").unlink()

    def results(self):
        return {file: (file.read_bytes(), file.stat().st_mtime_ns) for file in self.path.glob("*/output/out")}


@pytest.fixture
def disk(setup):
    (setup / "work/small").mkdir(parents=True)
    script = 'mount -t tmpfs -o size=1m tmpfs "$0" && echo mounted && exec cat'
    command = [
        "sh",
        "-c",
        'exec "$@"',
        "-",
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        script,
        setup / "work/small",
    ]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as holder:
        if (answer := holder.stdout.readline().strip()) != "mounted":
            pytest.skip(f"no tmpfs can be mounted in a namespace here: {answer}")
        setup.recipe(RECIPE)
        setup.write("recipe/small.py", "from lab import Step\nclass Small(Step): pass")
        yield Disk(setup, holder.pid)


CONFIG = """
    from small import Small
    done = Small("done").add_alias("done")
    tk.register_output("done", done.out)
    tk.register_output("running", Small("running", done.out, "wait_for('go')", resume="run").add_alias("running").out)
    gate = Step("gate", action="wait_for('go')")
    tk.register_output("new", Small("new", gate.out).add_alias("new").out)
    tk.register_output("elsewhere", Step("elsewhere", Step("user", done.out, "wait_for('go')").out).out)
"""


@pytest.mark.parametrize("fault", ["No space left on device", "Read-only file system"])
def test_a_disk_that_fails_in_mid_run_stops_only_its_jobs_and_they_go_on_afterwards(setup, disk, fault):
    is_full = "space" in fault
    setup.settings("""
        HEARTBEAT_TIMEOUT = 1
        def engine():
            from sisyphus.engines import LocalEngine
            return LocalEngine(cpus=4)
    """)
    setup.config(CONFIG)
    manager = setup.start_manager()
    wait_until(lambda: "running" in setup.runs())
    finished = disk.results()
    disk.fill() if is_full else disk.lock()
    setup.write("go")

    wait_until(lambda: "Finished output: output/elsewhere" in manager.output and "is unknown for now" in manager.output)
    assert re.search(rf"error: Job<alias/new .*\n.*work/small/Small.* cannot be written: {fault}", manager.output)
    assert re.search(rf"unknown for now:\n.*/verdict.1 cannot be written: {fault}", manager.output)
    disk.free() if is_full else disk.unlock()
    said = manager.wait(status=1)
    assert "Not computed: new\n" in said and "Traceback" not in said

    setup.manager()
    assert finished.items() <= disk.results().items() and (len(finished), len(disk.results())) == (1, 3)
    assert sorted(setup.runs()) == ["done", "elsewhere", "gate", "new", "running", "running", "user"]
