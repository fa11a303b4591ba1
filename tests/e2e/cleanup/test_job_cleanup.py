import json
import os
import signal
import tarfile
import tempfile
from pathlib import Path

import pytest
from support.console_lab import folder, prepare, script, snapshot
from support.harness import wait_until

AUTOMATIC = """
JOB_AUTO_CLEANUP = True
JOB_CLEANER_INTERVAL = 0.1
WAIT_PERIOD_JOB_CLEANUP = 0
"""
PACKED = {"finished", "finished.run.1", "job.save", "log.run.1", "submit_log.run"}


def visible(job):
    return {path.name for path in job.iterdir() if not path.name.startswith(".")}


def packed(job):
    with tarfile.open(job / "finished.tar.gz") as archive:
        return set(archive.getnames())


def is_clean(job):
    return visible(job) == {"finished.tar.gz", "info", "input", "output"}


def clean_with_a_manager(setup, jobs):
    """A further job keeps the manager alive until these are clean."""
    setup.settings(AUTOMATIC)
    setup.write("block-last")
    setup.config("tk.register_output('last', chain('a', 'b', 'c', 'last')[-1].out)")
    manager = setup.start_manager()
    wait_until(lambda: all(map(is_clean, jobs)) and "last" in setup.runs())
    assert (folder(setup, "last") / "work").exists()
    setup.write("go")
    return manager.wait()


@pytest.fixture
def computed(setup):
    prepare(setup)
    setup.manager()
    return setup


def test_the_manager_packs_finished_jobs_and_they_stay_finished(computed):
    jobs = [folder(computed, name) for name in "abc"]
    clean_with_a_manager(computed, jobs)
    assert all(packed(job) >= PACKED for job in jobs)
    computed.manager()
    assert computed.runs() == ["a", "b", "c", "last"]
    assert (jobs[0] / "output/out").read_text() == "a"


def test_the_settings_decide_which_subfolders_stay(computed):
    computed.settings("JOB_CLEANUP_KEEP_WORK = True\nJOB_CLEANUP_KEEP_INPUT = False")
    job = folder(computed, "b")
    computed.sis("shortcut", "clean_jobs")
    assert visible(job) == {"finished.tar.gz", "info", "work", "output"}
    assert (job / "work/scratch").exists() and f"input/lab_{folder(computed, 'a').name}" in packed(job)


def test_a_job_that_no_manager_saw_finish_is_cleaned_by_hand_but_a_failed_one_is_not(setup):
    prepare(setup)
    setup.write("fail-b")
    setup.manager(status=1)
    (folder(setup, "a") / "finished").unlink()
    before = snapshot(folder(setup, "b"))
    script(setup, "tk.cleaner.cleanup_jobs()")
    assert is_clean(folder(setup, "a"))
    assert snapshot(folder(setup, "b")) == before


def test_the_record_of_arguments_stays_readable_after_clean_up(computed):
    computed.sis("shortcut", "clean_jobs")
    job = folder(computed, "a")
    assert is_clean(job)
    assert json.loads((job / ".uphill/arguments.json").read_text())["arguments"] == {"name": "'a'", "source": "None"}
    computed.config("tk.register_output('result', Step('x').out)")
    assert f"compared with {job.name}: name: 'a' -> 'x'" in computed.manager()


def test_a_linked_job_is_used_but_never_cleaned_or_warned_about(computed, tmp_path):
    linked = folder(computed, "c")
    real = linked.rename(tmp_path / "theirs")
    linked.symlink_to(real)
    before = snapshot(real)
    output = clean_with_a_manager(computed, [folder(computed, name) for name in "ab"])
    output += computed.sis("shortcut", "clean_jobs")
    assert snapshot(real) == before
    assert "WARNING" not in output and computed.runs() == ["a", "b", "c", "last"]


def limit_file_size(setup, disposition):
    """A write beyond the limit fails as on a full disk, or kills the manager in the middle of it."""
    setup.settings(f"""{AUTOMATIC}
import resource, signal
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
signal.signal(signal.SIGXFSZ, signal.{disposition})
""")


@pytest.mark.parametrize(
    ("disposition", "status"), [("SIG_IGN", 0), ("SIG_DFL", -signal.SIGXFSZ)], ids=["full", "kill"]
)
def test_an_interrupted_clean_up_loses_nothing_and_is_repeated(computed, disposition, status):
    job = folder(computed, "a")
    log = os.urandom(300_000)
    (job / "log.run.1").write_bytes(log)
    limit_file_size(computed, disposition)
    computed.config("tk.register_output('a', Step('a').out)")
    output = computed.manager(status=status)
    assert status or "was not cleaned up" in output
    assert visible(job) >= PACKED and "finished.tar.gz" not in visible(job)
    clean_with_a_manager(computed, [job])
    with tarfile.open(job / "finished.tar.gz") as archive:
        assert archive.extractfile("log.run.1").read() == log


@pytest.mark.parametrize("kept_bytes", [0, 20, 150_000])
def test_an_archive_that_the_original_left_half_written_is_written_again(computed, kept_bytes):
    job = folder(computed, "a")
    (job / "log.run.1").write_bytes(os.urandom(300_000))
    with tarfile.open(job / "finished.tar.gz", "w:gz") as archive:
        for name in sorted(PACKED):
            archive.add(job / name, name)
    os.truncate(job / "finished.tar.gz", kept_bytes)
    computed.sis("shortcut", "clean_jobs")
    assert is_clean(job) and packed(job) >= PACKED


def test_a_clean_up_that_stopped_while_deleting_keeps_its_archive(computed):
    job = folder(computed, "a")
    computed.sis("shortcut", "clean_jobs")
    archive = (job / "finished.tar.gz").read_bytes()
    for name in ("finished", "log.run.1"):
        (job / name).touch()
    clean_with_a_manager(computed, [job])
    assert (job / "finished.tar.gz").read_bytes() == archive


@pytest.fixture
def other_filesystem(tmp_path):
    if not os.path.isdir("/dev/shm") or os.stat("/dev/shm").st_dev == tmp_path.stat().st_dev:
        pytest.skip("there is no second filesystem")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as path:
        yield Path(path)


def test_a_cleared_job_that_is_a_link_reruns_in_an_empty_folder_at_the_same_place(setup, other_filesystem):
    prepare(setup, "tk.register_output('result', Step('a').out)")
    job = setup / script(setup, "print(Step('a')._sis_path())").strip()
    real = other_filesystem / "job"
    real.mkdir()
    job.parent.mkdir(parents=True)
    job.symlink_to(real)
    flag = setup.write("fail-a")
    setup.manager(status=1)
    (real / "work/stale").touch()
    flag.unlink()
    setup.manager("-co")
    assert job.readlink() == real and (real / "output/out").read_text() == "a"
    assert not (real / "work/stale").exists() and not (real / "error.run.1").exists()
    old = job.with_name(f"{job.name}.cleared.0001")
    assert "as asked" in (old / "log.run.1").read_text() and (old / "work/stale").exists()


def test_a_job_is_migrated_across_filesystems(computed, other_filesystem):
    script(computed, "tk.export_graph('graph.txt')")
    (computed / "work").rename(computed / "old")
    (computed / "work").symlink_to(other_filesystem)
    script(computed, "tk.migrate_graph('graph.txt', 'old', mode='move')")
    computed.manager()
    assert computed.runs() == ["a", "b", "c"] and not list((computed / "old/lab").iterdir())
