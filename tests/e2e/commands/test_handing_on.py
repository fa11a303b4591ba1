"""`sis export`, `sis import`, and the notes that links leave with a job's owner."""

import io
import os
import pickle
import shutil
import signal
import tarfile
import tempfile
from pathlib import Path

import pytest
from support.environment_lab import files_with
from support.harness import DATA, SIS, Setup
from support.ordinary_users import COLLEAGUE, OWNER, share, sis_as
from support.provenance_lab import answer, append, commit_all, fresh_copy, two_steps
from support.removal_lab import BEFORE_THE_RENAME, PAUSE, await_pause, resume

SECRET = "s3cr3t-0123456789"
WITH_LINKS = """
os.chdir(os.path.dirname(self.out))
write("large", "x" * 200_000)
os.chmod("large", 0o4755)
os.link("large", "twin")
os.symlink(os.path.abspath("large"), "own")
os.symlink(self.after, "input")
os.symlink(os.path.join(gs.BASE_DIR, "outside.txt"), "outside")
__import__("pickle").dump(1, open("value", "wb"))
print(os.environ["HF_TOKEN"])
"""
LINKING = ("shortcut", "import_from_dir", "--dir")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    setup = Setup(tmp_path_factory.mktemp("source") / "setup")
    two_steps(setup, WITH_LINKS)
    setup.write("outside.txt", "from outside")
    commit_all(setup)
    append(setup, "config.py", f"    b.set_env('HF_TOKEN', {SECRET!r})")
    setup.manager()
    assert "outside.txt, whose content takes its place" in setup.sis("export", "b", "--with-inputs", "-o", "all.tar")
    return setup


@pytest.fixture
def other(source, tmp_path):
    return fresh_copy(source, tmp_path / "else" / "where")


def files_in(setup):
    return [path for path in (setup / "work").rglob("*") if path.is_file()]


@pytest.mark.parametrize("way", ["all.tar", "alone.tar", "work"])
def test_an_imported_result_reruns_nothing_and_has_the_same_provenance(source, other, way):
    if way == "alone.tar":
        source.sis("export", "alias/b/output/large", "-o", way)
    arrived = answer(other, "import", source / way)
    assert len(arrived["imported"]) == (1 if way == "alone.tar" else 2)
    assert [name.rpartition("/")[2] for name in arrived["pickles"]] == ["value"]
    assert "stale" not in other.manager() and other.runs() == []
    assert answer(other, "provenance", "output/b") == answer(source, "provenance", "output/b")

    output = (other / "alias/b/output").resolve()
    assert [(output / name).read_text() for name in ("out", "input", "outside")] == ["done+", "done", "from outside"]
    assert os.readlink(output / "own") == "large" and (output / "twin").samefile(output / "large")
    assert (output / "input").resolve().is_relative_to(other.path)
    assert (output / "large").samefile(source / "alias/b/output/large") is (way == "work")
    assert way == "work" or (output / "large").stat().st_mode & 0o4100 == 0o100
    assert not any(SECRET.encode() in file.read_bytes() for file in [source / "all.tar", *files_in(other)])
    assert not (other / "alias/b/job.save").exists()


def test_it_replaces_nothing_and_what_it_brought_can_be_handed_on_and_removed(source, other, tmp_path):
    a, b = ((source / "alias" / name).resolve().relative_to(source.path) for name in "ab")
    mine = other.write(f"{a}/output/out", "mine")
    assert "is here but not finished" in other.sis("import", source / "all.tar", status=1)
    assert files_in(other) == [mine]
    other.write(f"{a}/finished")
    assert "Imported 1 job. 1 job had finished here already." in other.sis("import", source / "all.tar")
    assert mine.read_text() == "mine"

    assert "exists" in other.sis("export", b, "-o", "config.py", status=1)
    other.sis("export", b, "-o", "again.tar")
    third = fresh_copy(source, tmp_path / "third")
    third.sis("import", other / "again.tar")
    assert answer(third, "provenance", b) == answer(source, "provenance", b)
    third.config("tk.register_output('a', Step('a').out)")
    assert answer(third, "gc", "--yes")["deleted"] == [str(b)]
    assert answer(third, "import", source / "work", "config.py")["imported"] == [str(a.relative_to("work"))]


def test_a_file_in_a_job_names_it_and_slips_are_refused(source, other):
    assert "an export is an uncompressed file" in source.sis("export", "b", "-o", "b.tar.gz", status=1)
    assert "lies in no job's folder" in source.sis("provenance", "outside.txt", status=1)
    piped = ["sh", "-c", 'cat "$0" | "$@"', source / "all.tar", SIS]
    assert "Give a readable file, and no pipe" in other.sis("import", "/dev/stdin", command=piped, status=1)
    below = Setup(other / "below")
    (below / "settings.py").unlink()
    assert "does not look like a setup" in below.sis("import", source / "all.tar", status=1)
    assert answer(other, "import", source / "output/b")["imported"] == [answer(source, "provenance", "b")["job"]]


def test_an_export_of_the_first_format_is_still_imported(setup):
    (name,) = answer(setup, "import", DATA / "export-1.tar.gz")["imported"]
    assert [(setup / "work" / name / "output" / file).read_text() for file in ("text", "twin", "link")] == ["up\n"] * 3
    assert answer(setup, "provenance", name)["jobs"][0]["arguments"] == {"word": "up"}


def test_reopening_an_imported_job_leaves_the_colleagues_files_alone(source, other):
    other.sis("import", source / "work")
    assert "an import has no logs" in other.sis("logs", "a", status=1)
    other.sis("retry", "--reopen", "a")
    assert not (other / (source / "alias/a").resolve().relative_to(source.path) / "output/out").samefile(
        source / "alias/a/output/out"
    )


def test_jobs_of_the_original_are_imported_only_under_their_ids(setup, tmp_path):
    with tarfile.open(DATA / "old-setup/work.tar.gz") as tar:
        tar.extraction_filter = getattr(tarfile, "fully_trusted_filter", None)
        tar.extractall(tmp_path / "theirs")
    assert "holds no finished job" in setup.sis("import", tmp_path / "theirs/work/old", status=1)
    name = answer(setup, "import", tmp_path / "theirs/work")["imported"][0]
    assert answer(setup, "provenance", name) == answer(setup, "provenance", tmp_path / "theirs/work" / name)


def test_a_file_that_is_cut_short_or_damaged_or_a_full_disk_leaves_nothing(source, other):
    data = (source / "all.tar").read_bytes()
    with tarfile.open(source / "all.tar") as tar:
        large, last = next(one for one in tar if one.name.endswith("/large")), tar.getmembers()[-2]
    for length in (0, large.offset_data + 100, last.offset):
        (other / "cut.tar").write_bytes(data[:length])
        assert "Nothing was imported: cut.tar is cut short" in other.sis("import", "cut.tar", status=1)
    for packed, damaged in ((b"xxxx", b"xxyx"), (b'"succeeded"', b'"sucseeded"')):
        (other / "damaged.tar").write_bytes(data.replace(packed, damaged, 1))
        assert "(not as it was packed: " in other.sis("import", "damaged.tar", status=1)
    limited = ["prlimit", "--fsize=100000", SIS]
    assert "Free some space" in other.sis("import", source / "all.tar", command=limited, status=1)
    assert os.listdir(other / "work") == []
    assert "Traceback" not in source.sis("export", "b", "-o", other / "no.tar", command=limited, status=1)
    assert not list(other.path.glob(".draft*")) and not (other / "no.tar").exists()


@pytest.mark.parametrize("way", ["all.tar", "work"])
def test_an_import_that_is_ended_between_two_renames_is_taken_back_or_has_only_jobs_with_their_inputs(
    source, other, way
):
    a, b = (other / (source / "alias" / name).resolve().relative_to(source.path) for name in "ab")
    other.settings(PAUSE)
    for number, left in ((signal.SIGTERM, []), (signal.SIGKILL, [a])):
        importing = other.start("import", source / way, env={"PAUSE": f"os.rename {b.name}'"})
        assert await_pause(other, importing) and a.exists()
        importing.process.send_signal(number)
        importing.process.wait()
        resume(other)
        assert other.jobs("Step") == left and any(other.path.glob("work/.import.*")) is bool(left)
    assert "Imported 1 job." in other.sis("import", source / way)
    assert os.listdir(other / "work") == ["lab"] and sorted(os.listdir(a.parent)) == sorted([a.name, b.name])


def test_an_export_that_is_ended_leaves_no_file(source, other):
    other.settings(PAUSE)
    exporting = other.start("export", source / "output/b", "-o", "b.tar", env={"PAUSE": "os.rename b.tar"})
    assert await_pause(other, exporting) and any(other.path.glob(".draft*"))
    exporting.process.terminate()
    exporting.process.wait()
    assert not any(other.path.glob(".draft*")) and not (other / "b.tar").exists()


class Marker:
    """Loading its pickle makes a folder."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_an_import_runs_nothing_that_it_is_given(source, other, tmp_path):
    marker, theirs = tmp_path / "marker", tmp_path / "theirs"
    shutil.copytree(source.path, theirs, symlinks=True)
    a, b = (theirs / (source / "alias" / name).resolve().relative_to(source.path) for name in "ab")
    for file in (a / "job.save", b / "job.save", b / "output/value", b / "output/out"):
        file.write_bytes(pickle.dumps(Marker(marker)))
    for name in ("settings.py", "config.py", "recipe/lab.py"):
        (theirs / name).write_text(f"import os; os.mkdir({str(marker)!r})")
    with tarfile.open(a / "finished.tar.gz", "w:gz") as cleaned_up:
        cleaned_up.add(a / "job.save", "job.save")
    (a / "job.save").unlink()

    other.sis("export", b, "--with-inputs", "-o", "theirs.tar")
    for way in (other / "theirs.tar", theirs):
        assert "Reading a pickle runs code" in other.sis("import", way)
        assert len(answer(other, "provenance", b.relative_to(theirs))["jobs"]) == 2
        other.manager()
        assert not marker.exists() and other.runs() == []
        assert not files_with("mkdir", other / a.relative_to(theirs))
        shutil.rmtree(other / "work")
    pickle.loads((b / "job.save").read_bytes())
    assert marker.exists()


def test_a_member_that_an_export_would_not_hold_is_refused(source, other, tmp_path):
    job = str((source / "alias/b").resolve().relative_to(source / "work"))
    strays = [
        (f"{tmp_path}/stray", tarfile.REGTYPE, ""),
        (f"{job}/output/../../../../../stray", tarfile.REGTYPE, ""),
        (f"{job}/job.save", tarfile.REGTYPE, ""),
        (f"{job}/finished.tar.gz", tarfile.REGTYPE, ""),
        (f"{job}/.uphill/code.json", tarfile.REGTYPE, ""),
        (f"{job}/.uphill/stray.json", tarfile.SYMTYPE, "../output/out"),
        (f"{job}/output/stray", tarfile.SYMTYPE, "../../../../settings.py"),
        (f"{job}/output/stray", tarfile.SYMTYPE, str(tmp_path)),
        (f"{job}/output/stray", tarfile.LNKTYPE, "../../settings.py"),
        (f"{job}/output/stray", tarfile.FIFOTYPE, ""),
    ]
    for name, kind, target in strays:
        with tarfile.open(source / "all.tar") as good, tarfile.open(other / "bad.tar", "w") as bad:
            *members, end = good
            for member in members:
                bad.addfile(member, good.extractfile(member) if member.isfile() else None)
            stray = tarfile.TarInfo(name)
            data = pickle.dumps(Marker(tmp_path / "stray")) if kind == tarfile.REGTYPE else b""
            stray.type, stray.linkname, stray.size = kind, target, len(data)
            bad.addfile(stray, io.BytesIO(data))
            bad.addfile(end, good.extractfile(end))
        assert "is not as `sis export` writes it" in other.sis("import", "bad.tar", status=1)
    assert os.listdir(other / "work") == [] and not list(tmp_path.rglob("stray"))


def give_up_the_jobs(setup):
    setup.config("tk.register_output('c', Step('c').out)")


def test_a_linked_job_stays_for_as_long_as_the_link(setup, tmp_path):
    two_steps(setup)
    setup.manager()
    other = fresh_copy(setup, tmp_path / "other")
    other.sis(*LINKING, setup / "work")
    assert "has a link to it" in setup.sis("retry", "--fresh", "b", status=1)
    other.path = other.path.rename(tmp_path / "moved")
    other.sis(*LINKING, setup / "work")
    give_up_the_jobs(setup)
    assert setup.sis("gc", "--yes").count(f"has a link to it, {other.path}/work/lab/Step.") == 2
    shutil.rmtree(other / "work")
    assert "Deleted 2 folders" in setup.sis("gc", "--yes")


def test_a_link_that_is_made_just_before_the_removal_keeps_its_job(setup, tmp_path):
    two_steps(setup)
    setup.settings(PAUSE)
    setup.manager()
    other = fresh_copy(setup, tmp_path / "other")
    give_up_the_jobs(setup)
    remover = setup.start("gc", "--yes", env=BEFORE_THE_RENAME)
    assert await_pause(setup, remover)
    other.sis(*LINKING, setup / "work")
    resume(setup)
    assert remover.wait().count("a link to it has just been made") == len(setup.jobs("Step")) == 2


@pytest.mark.root
def test_two_users_link_and_import():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # any other run of pytest closes tmp_path to them
        theirs = Setup(Path(folder, "theirs"))
        two_steps(theirs)
        mine, copies = (fresh_copy(theirs, Path(folder, name)) for name in ("mine", "copies"))
        for setup in (theirs, mine, copies):
            share(setup.path)
        owner, colleague = {"command": sis_as(OWNER, umask="022")}, {"command": sis_as(COLLEAGUE, umask="077")}
        theirs.manager(**owner)
        theirs.sis("export", "b", "-o", "b.tar", **owner)
        provenance = answer(theirs, "provenance", "b", **owner)
        copies.sis("import", theirs / "b.tar", **colleague)
        assert "Imported 1 job." in copies.sis("import", theirs / "work", **colleague)
        assert answer(copies, "provenance", provenance["job"], **colleague) == provenance

        assert f"`chmod g+w {theirs.path}/work/lab`" in mine.sis(*LINKING, theirs / "work", **colleague)
        (theirs / "work/lab").chmod(0o2775)
        assert "no note" not in mine.sis(*LINKING, theirs / "work", **colleague)
        assert answer(mine, "provenance", provenance["job"], **colleague) == provenance
        for setup in (theirs, mine):
            give_up_the_jobs(setup)
        output = theirs.sis("gc", "--yes", **owner)
        assert output.count(f"{COLLEAGUE} has a link to it") == output.count("cannot be checked from here") == 2
        mine.sis("gc", "--yes", **colleague)
        assert "Deleted 2 folders" in theirs.sis("gc", "--yes", **owner)
        copies.manager(**colleague)
        assert (copies / "output/b").read_text() == "done+" and copies.runs() == []
