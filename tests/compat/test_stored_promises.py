"""What has been released keeps working: the public interface, and what users have stored."""

import ast
import gzip
import runpy
import shutil
import tarfile

import pytest
from support import public_api
from support.harness import DATA

from sisyphus.store.job_folder import JobFolder


def test_nothing_public_has_gone_or_changed():
    assert sorted(public_api.recorded() - public_api.current()) == []


def test_everything_public_is_on_record():
    unrecorded = sorted(public_api.current() - public_api.recorded())
    assert unrecorded == [], "Make these private, or promise them forever: python tests/support/public_api.py"


@pytest.fixture
def stored(setup):
    for file in (DATA / "format-1").glob("*.py"):
        shutil.copy(file, setup.path)
    with tarfile.open(DATA / "format-1/work.tar.gz") as archive:
        for member in filter(tarfile.TarInfo.isfile, archive):
            setup.write(member.name).write_bytes(archive.extractfile(member).read())
    for folder in setup.path.glob("work/stored/*"):
        (folder / "output").mkdir(exist_ok=True)
    setup.sis("manager", "-io", answers="u\nn\n")
    return setup


def test_a_work_directory_in_format_1_is_continued(stored):
    output = stored.manager(status=1)
    assert sorted(stored.runs()) == ["array.2", "interrupted.1", "lost.1", "queued.1"]
    assert "Task run.1: AssertionError" in output
    assert ast.literal_eval((stored / "output/lost").read_text()) == ["lost", "finished", "cleaned"]
    assert (stored / "output/training/model").read_text() == "trained"
    assert len((stored / "alias/training/submit_log.run").read_text().splitlines()) == 1
    stored.manager("-co")
    assert stored.runs()[4:] == ["failed.1"]


def test_every_record_in_format_1_is_read(stored):
    def attempts(alias):
        return JobFolder(str(stored / "alias" / alias)).task("run", 1).attempts()

    causes = {name: attempts(name)[0].verdict.outcome.cause.value for name in ("training", "failed", "interrupted")}
    assert causes == {"training": "succeeded", "failed": "failed", "interrupted": "interrupted"}
    assert attempts("training")[0].claim.nodes == 2
    assert attempts("queued")[0].intent.rqmt == {"cpu": 1, "mem": 1, "time": 1}
    cleaned = JobFolder(str(stored / "alias/cleaned"))
    assert cleaned.arguments()["arguments"] == {"name": "'cleaned'", "after": "None", "ids": "1"}
    assert cleaned.output_sizes().sizes == {"out": len("['cleaned']\n")}


def test_a_task_queued_in_format_1_starts_under_todays_worker(stored):
    relocate = runpy.run_path(str(DATA / "old-setup/check"))["relocate_pickle"]
    saved = stored / "alias/queued/job.save"
    saved.write_bytes(gzip.compress(relocate(gzip.decompress(saved.read_bytes()), str(stored.path))))
    stored.sis("worker", saved.parent.resolve(), "run", 1)
    assert stored.runs() == ["queued.1"] and (saved.parent / "finished.run.1").exists()


def test_a_record_in_a_newer_format_stops_only_its_job(stored):
    verdict = stored / "alias/interrupted/.uphill/run.1/verdict.1"
    verdict.write_text(verdict.read_text().replace('"format": 1', '"format": 99'))
    assert "Upgrade Uphill" in stored.manager(status=1)
    assert sorted(stored.runs()) == ["array.2", "lost.1", "queued.1"]
