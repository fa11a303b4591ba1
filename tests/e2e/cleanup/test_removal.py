"""Every command that deletes or moves jobs follows one rule."""

import json
import os
import shutil
import signal
import subprocess

import pytest
from support.console_lab import snapshot
from support.harness import wait_until
from support.inspect_lab import data
from support.ordinary_users import COLLEAGUE, OWNER, share, sis_as
from support.removal_lab import (
    BEFORE_THE_RENAME,
    SPELLINGS,
    YES,
    await_pause,
    config,
    neighbour,
    prepare,
    resume,
    seen,
    stored,
)

# Each would take the job "a" away.
COMMANDS = {
    "gc": ["gc", "--yes", "other.py"],
    "clean_unused": ["s", "clean_unused", "--mode", "move", "other.py"],
    "keep value": ["s", "clean_by_keep_value", "--keep_value", "20", "config.py"],
    "descendants": ["s", "remove_job_and_descendants", "--job", "lab/Stored", "config.py"],
    "fresh": ["retry", "--fresh", "a", "config.py"],
}
each_command = pytest.mark.parametrize("command", COMMANDS.values(), ids=list(COMMANDS))


@pytest.fixture
def lab(setup):
    prepare(setup)
    config(setup, "config.py", "keep_behind(Stored('a'))")
    config(setup, "other.py", "keep(Stored('other'))")
    setup.manager()
    return setup


@pytest.fixture
def other(lab):
    second = neighbour(lab)
    yield second
    second.end_processes()


def start_reader(setup, spelling="output", **options):
    manager = setup.start_manager(config(setup, "reads.py", f"reader('r', Stored('a'), {spelling!r})"), **options)
    wait_until(lambda: "r" in setup.runs() or manager.process.poll() is not None)
    return manager


def finish_reader(setup, manager):
    setup.write("go")
    manager.wait()
    first, last = seen(setup, "r")
    assert first == last and first[0] == "a"


def litter(setup):
    return [path.name for path in (setup / "work").rglob(".*") if path.name.startswith((".bin", ".removal", ".reader"))]


def without_roots_rights(setup):
    if os.geteuid() == 0:
        setup.sis_command = ["setpriv", "--bounding-set", "-dac_override,-dac_read_search", *setup.sis_command]


@each_command
def test_a_job_stays_while_a_job_of_another_setup_reads_it_and_goes_afterwards(lab, other, command):
    manager = start_reader(other)
    output = lab.sis(*command, answers=YES, status=None)
    assert "a queued or running job reads from it, work/lab/Reader." in output
    finish_reader(other, manager)
    lab.sis(*command, answers=YES)
    assert "a" not in stored(lab) and litter(lab) == []


@each_command
def test_a_reader_that_starts_just_before_the_removal_keeps_its_input(lab, other, command):
    if command in (COMMANDS["descendants"], COMMANDS["fresh"]):
        shutil.rmtree(lab.job("Last"))  # which would be the first to go
    remover = lab.start(*command, answers=YES, env=BEFORE_THE_RENAME)
    assert await_pause(lab, remover)
    manager = start_reader(other)
    resume(lab)
    assert "a job that reads from it has just been submitted" in remover.wait(status=None)
    finish_reader(other, manager)
    assert litter(lab) == []


def test_a_job_keeps_its_input_between_two_tasks_and_goes_no_further_without_it(lab):
    recipe = """
class Two(Job):
    def __init__(self, source):
        self.source, self.out = source, self.output_path("out")
    def tasks(self):
        return [Task("first"), Task("second")]
    def first(self):
        note("first")
        wait_for("go")
    def second(self):
        write(self.out, read(self.source))
"""
    (lab / "recipe/lab.py").write_text((lab / "recipe/lab.py").read_text() + recipe)
    manager = lab.start_manager(config(lab, "two.py", "tk.register_output('two', Two(Stored('a').out).out)"))
    wait_until(lab.runs)
    manager.process.send_signal(signal.SIGSTOP)
    lab.write("go")
    wait_until((lab.job("Two") / "finished.first.1").exists)
    assert "a queued or running job reads from it" in lab.sis(*COMMANDS["fresh"], status=1)
    (stored(lab)["a"] / "finished").unlink()
    (stored(lab)["a"] / "finished.run.1").unlink()
    manager.process.send_signal(signal.SIGCONT)
    assert "was cleared or reopened" in manager.wait(status=1)
    assert not (lab.job("Two") / "log.second.1").exists()


def test_readers_keep_their_inputs_however_they_spell_them(setup):
    prepare(setup)
    names = [f"s{number}" for number in range(len(SPELLINGS))]
    jobs = f"[*map(Stored, {names}), Stored('behind'), Stored('unused'), Stored('linked', 'behind')]"
    setup.manager(config(setup, "config.py", f"keep(*{jobs})"))
    readers = f"[reader('r' + one, Stored(one), how) for one, how in zip({names}, {SPELLINGS})]"
    config(setup, "reads.py", f"{readers}; reader('last', Stored('linked', 'behind'), 'real path')")
    config(setup, "other.py", "keep(Stored('other'))")
    needed = {*names, "behind", "linked"}

    setup.sis("gc", "--yes", "reads.py")
    assert stored(setup).keys() == needed
    manager = setup.start_manager("reads.py")
    wait_until(lambda: len(list(setup.path.glob("work/lab/Reader.*/.uphill/run.1/intent.1"))) == len(names) + 1)
    setup.sis("gc", "--yes", "other.py")
    assert stored(setup).keys() == needed
    setup.write("go")
    manager.wait()
    setup.sis("gc", "--yes", "other.py")
    assert stored(setup) == {}


@pytest.mark.parametrize("how", ["set_env('MODEL', real)", "extra = tk.Path(real)", "extra = 'alias/a'"])
def test_what_a_job_is_given_after_its_construction_counts_too(lab, other, how):
    body = f"real = os.path.realpath(Stored('a').out); job = Reader('r', 'none'); job.{how}; keep(job)"
    lab.sis("gc", "--yes", config(lab, "reads.py", body))
    assert "a" in stored(lab)
    manager = lab.start_manager("reads.py")
    wait_until(lab.runs)
    other.sis("gc", "--yes", config(other, "other.py", "keep(Stored('other'))"))  # which has no such alias
    assert "a" in stored(lab)
    lab.write("go")
    manager.wait()


@pytest.mark.parametrize("command", ["keep value", "descendants", "fresh"])
def test_a_job_stays_if_the_finished_output_of_another_config_is_a_link_into_it(lab, command):
    lab.manager(config(lab, "two.py", "keep(Stored('picked', 'a'))"))
    assert "stays, and leads into it" in lab.sis(*COMMANDS[command], answers=YES, status=None)
    assert (lab / "output/picked").read_text() == "a"


def test_copies_of_a_job_that_were_made_by_hand_stay(lab):
    folder = stored(lab)["a"]
    copies = [lab / "work/backup" / folder.name, lab / "work/anna/work/lab" / folder.name, lab / f"{folder}.bak"]
    for copy in copies:
        shutil.copytree(folder, copy, symlinks=True)
    (copies[0] / ".uphill/arguments.json").unlink()  # as in a job of the original
    log = lab.write("work/logs.202612290200/log.train.1", "mine")
    assert lab.sis(*COMMANDS["gc"]).count("someone has copied or renamed it") == len(copies)
    assert not folder.exists() and all(path.exists() for path in (*copies, log))


def test_a_pattern_selects_no_job_by_the_letters_of_its_hash(lab):
    hashed = stored(lab)["a"].name.partition(".")[2]
    lab.sis("retry", "--fresh", f"nothing|{hashed[3:8]}", status=1)
    assert "a" in stored(lab)
    lab.sis("retry", "--fresh", f"nothing|{hashed}")
    assert stored(lab) == {}


@pytest.mark.parametrize(
    "rest",
    [
        "async def py(): keep(Stored('b')); asyncio.ensure_future(part('x')); await asyncio.sleep(0)",
        "def py(): keep(Stored('b')); tk.register_callback(part, 0)",
        "keep(Stored('b'))\ndef py(): yield keep(Stored('a'))",
    ],
    ids=["a task that fails", "an async callback", "a generator"],
)
def test_nothing_goes_if_a_part_of_a_config_has_not_run(lab, rest):
    lab.write("short.py", f"import asyncio\nfrom lab import *\nasync def part(n): keep(Stored('a' * n))\n{rest}\n")
    assert "did not load to its end" in lab.sis("gc", "--yes", "short.py", status=1)
    assert "a" in stored(lab)


def test_an_input_that_holds_the_whole_setup_keeps_no_job_but_the_work_directory_keeps_all(lab):
    for path, left in [("work", {"a"}), (".", set())]:
        config(lab, "reads.py", f"tk.register_output('r', Reader('r', tk.Path({path!r})).out)")
        lab.sis("gc", "--yes", "reads.py")
        assert stored(lab).keys() == left


def test_a_low_keep_value_does_not_break_the_links_of_a_job_that_stays(setup):
    prepare(setup)
    body = "high = Stored('high', 'low'); high.keep_value(90); keep_behind(high, Stored('low'), Stored('lone'))"
    setup.manager(config(setup, "config.py", body))
    setup.sis(*COMMANDS["keep value"], answers=YES)
    assert stored(setup).keys() == {"high", "low"}


@pytest.mark.parametrize("command", ["descendants", "fresh"])
def test_a_job_that_the_config_also_reads_by_name_is_not_taken_from_under_it(lab, command):
    config(lab, "config.py", "keep_behind(Stored('a')); reader('r', Stored('a'), 'link')")
    output = lab.sis(*COMMANDS[command], answers=YES, status=1)
    assert "Nothing was changed" in output and "reads from it by the name links/r/job/output/out" in output
    assert "a" in stored(lab) and lab.jobs("Last")


def test_a_failed_job_is_not_cleared_while_another_reads_what_it_left(setup):
    prepare(setup)
    setup.write("fail-a")
    setup.manager(config(setup, "config.py", "keep(Stored('a'))"), status=1)
    manager = start_reader(setup, "real path")
    (setup / "fail-a").unlink()
    assert "is not cleared: a queued or running job reads from it" in setup.manager("-co", status=1)
    finish_reader(setup, manager)
    assert "Cleared" in setup.manager("-co")


def test_a_job_is_neither_reopened_nor_migrated_under_its_reader(lab, other):
    lab.sis("console", "-s", "-c", "tk.export_graph('graph')")
    manager = start_reader(other)
    assert "a queued or running job reads from it" in lab.sis("retry", "--reopen", "a", status=1)
    config(lab, "config.py", "keep_behind(Stored('renamed'))")
    assert "is not moved: a queued" in lab.sis("console", "-s", "-c", "tk.migrate_graph('graph', mode='move')")
    finish_reader(other, manager)


def test_clean_jobs_leaves_a_work_folder_that_is_being_read(lab):
    scratch = stored(lab)["a"] / "work/scratch"
    scratch.write_text("a")
    body = f"tk.register_output('r', Reader('r', tk.Path({str(scratch)!r})).out)"
    manager = lab.start_manager(config(lab, "reads.py", body))
    wait_until(lab.runs)
    assert "is not cleaned up: a queued or running job reads from it" in lab.sis("s", "clean_jobs")
    assert (lab.job("Last") / "finished.tar.gz").exists()
    finish_reader(lab, manager)
    lab.sis("s", "clean_jobs")
    assert not scratch.exists()


def test_neither_a_name_nor_a_marker_makes_a_folder_a_job(lab):
    own = {
        "corpus.preprocessed": ["data.txt"],
        "backup.202612290200": ["finished", "data.txt"],
        "lab/Stored.123456789012": ["info", "finished", "output/data.txt"],
        "lab/Notes.123456789012.cleared.0001": ["log.txt.1", "data.txt"],
        "plain": ["info", "output/data.txt"],
    }
    files = [lab.write(f"work/{folder}/{name}") for folder, names in own.items() for name in names]
    (lab / "work/disk.notmounted12").symlink_to("/not/mounted")
    assert len(data(lab, "gc", "--yes", "other.py")["deleted"]) == 2
    folders = [f"work/{folder}" for folder in own]
    output = lab.sis("console", "-s", "-c", f"tk.cleaner.remove_directories({folders}, 'Mine:', force=True)")
    assert output.count("it is not a job's folder") == len(own)
    assert all(file.exists() for file in files) and (lab / "work/disk.notmounted12").is_symlink()


def test_a_package_folder_in_a_list_stands_for_its_jobs(lab):
    notes = lab.write("work/lab/notes.txt")
    lab.sis("console", "-s", "-c", "tk.cleaner.remove_directories(['work/lab'], 'All:', force=True)")
    assert list(notes.parent.iterdir()) == [notes]


@pytest.mark.parametrize("command", [["gc", "--yes"], ["s", "clean_unused"]], ids=["gc", "shortcut"])
@pytest.mark.parametrize("end", ["sys.exit(0)", "os._exit(0)", "await tk.async_run(Stored('slow').out)"])
def test_nothing_goes_if_one_config_stops_short_of_its_end(lab, command, end):
    lab.write(
        "short.py", f"from lab import *\nasync def py():\n    keep(Stored('b'))\n    {end}\n    keep(Stored('a'))\n"
    )
    assert "short.py did not load to its end" in lab.sis(*command, "other.py", "short.py", answers=YES, status=1)
    assert "a" in stored(lab) and not list(lab.path.glob("used_paths*"))


def test_the_console_removes_nothing_after_a_config_has_failed_in_it(lab):
    config(lab, "broken.py", "1 / 0")
    code = "import contextlib\nwith contextlib.suppress(Exception): tk.config_manager.load_configs('broken.py')\n"
    output = lab.sis("console", "-s", "-c", code + "tk.cleaner.cleanup_unused()", "other.py", answers=YES, status=1)
    assert "broken.py has not loaded to its end" in output and "a" in stored(lab)


def test_the_console_keeps_the_jobs_of_a_callback_that_is_ready(lab):
    config(lab, "calls.py", "keep(Stored('other')); tk.register_callback(lambda: keep(Stored('a')))")
    lab.sis("console", "-s", "-c", "tk.cleaner.cleanup_unused()", "calls.py", answers=YES)
    assert "a" in stored(lab) and not lab.jobs("Last")


@pytest.mark.parametrize(
    ("part", "mode", "cause"),
    [
        ("", 0o000, "cannot be read: Permission denied"),
        ("output", 0o000, "output cannot be read: Permission denied"),
        ("output", 0o555, "output is not writable for you"),
    ],
)
def test_what_cannot_be_deleted_is_named_and_stays_whole_under_its_name(lab, part, mode, cause):
    folder = stored(lab)["a"]
    before = snapshot(folder)
    without_roots_rights(lab)
    (folder / part).chmod(mode)
    reports = [json.loads(lab.sis("--log_level", 40, "gc", "--json", "--yes", "other.py")) for _ in range(2)]
    (folder / part).chmod(0o755)
    for report in reports:
        (kept,) = report["kept"]
        assert kept["folder"] == f"work/lab/{folder.name}" and cause in kept["reason"]
    assert snapshot(folder) == before and list(folder.parent.iterdir()) == [folder]


@pytest.mark.root
def test_a_job_with_a_disk_mounted_in_it_is_not_deleted(lab):
    output = stored(lab)["a"] / "output"
    script = 'mount -t tmpfs none "$0" && echo data >"$0/file" && "$@" && cat "$0/file"'
    text = lab.sis("-c", script, output, *lab.sis_command, "gc", "--yes", "other.py", command=["unshare", "-m", "sh"])
    assert "another filesystem is mounted on" in text and text.endswith("data\n")


def test_a_removal_that_was_killed_leaves_no_half_job_and_the_next_completes_it(lab):
    remover = lab.start(*COMMANDS["gc"], env={"PAUSE": "shutil.rmtree /.bin."})
    assert await_pause(lab, remover)
    remover.kill()
    assert stored(lab) == {}
    assert lab.sis(*COMMANDS["gc"]).count("left by a removal that was cut short") == 2
    assert list((lab / "work/lab").iterdir()) == []


def test_a_removal_that_was_killed_before_it_took_anything_holds_up_no_reader(lab):
    remover = lab.start(*COMMANDS["gc"], env=BEFORE_THE_RENAME)
    assert await_pause(lab, remover)
    remover.kill()
    finish_reader(lab, start_reader(lab))
    assert litter(lab) == []


@pytest.mark.root
@pytest.mark.parametrize("umask", ["002", "077"])
def test_a_colleagues_running_reader_keeps_its_input_even_if_its_folder_is_private(lab, umask):
    config(lab, "reads.py", "")
    share(lab.path)
    lab.write("runs.log").chmod(0o666)
    manager = start_reader(lab, command=sis_as(COLLEAGUE, umask))
    for command in ("gc", "fresh"):
        output = lab.sis(*COMMANDS[command], command=sis_as(OWNER), status=None)
        assert "reads from it" in output and "Traceback" not in output
    finish_reader(lab, manager)
    output = lab.sis(*COMMANDS["gc"], command=sis_as(OWNER))
    assert ("Some belong to man" if umask == "002" else "cannot be read: Permission denied") in output
    assert stored(lab) == {} and litter(lab) == []


@pytest.mark.root
def test_an_immutable_file_keeps_its_job_whole(lab):
    folder = stored(lab)["a"]
    before = snapshot(folder)
    if subprocess.run(["chattr", "+i", folder / "output/out"], capture_output=True).returncode:
        pytest.skip("this filesystem has no immutable files")
    try:
        assert "output/out is immutable" in lab.sis(*COMMANDS["gc"])
    finally:
        subprocess.run(["chattr", "-R", "-i", lab / "work/lab"], capture_output=True)
    assert snapshot(folder) == before
