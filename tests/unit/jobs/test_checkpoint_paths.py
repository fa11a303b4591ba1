"""Checkpoint paths, collections and the keeper, without a manager."""

import errno
import functools
import os
import pathlib
import pickle
import shutil
import threading

import pytest
from support.in_process import Step, empty_model, finish  # noqa: F401

from sisyphus import tk
from sisyphus.attempts.policy import Status
from sisyphus.base.errors import UserError
from sisyphus.checkpoints import kept_copies
from sisyphus.jobs import CheckpointPattern, SelectBestJob, TrainingJob
from sisyphus.manager.scheduler import Steps
from sisyphus.model.job_progress import tasks_of
from sisyphus.store import metrics_file
from sisyphus.store.job_folder import folder_of
from sisyphus.tools import sis_hash
from sisyphus.ui.terminal.live import activity_of

LIGHTNING = CheckpointPattern("epoch=*-step={step}.ckpt")


def evaluate(step, checkpoint, data="dev"):
    return Step(checkpoint, data).var


evaluate.__module__ = "config"


def started(pattern=None):
    train = TrainingJob("train.py", checkpoints=pattern)
    train._sis_setup_directory()
    return train


def save(train, step):
    if train.checkpoints:
        file = pathlib.Path(train.out_dir, f"epoch=0-step={step}.ckpt")
    else:
        file = pathlib.Path(train.checkpoint_dir, f"step-{step}/weights")
        file.parent.mkdir()
    file.write_text(f"weights {step}")
    return file


def test_ids_are_pinned():
    train = TrainingJob("train.py")
    results = train.on_checkpoint(functools.partial(evaluate, data=tk.Path("dev.txt")))
    ids = [
        SelectBestJob(results).job_id(),
        SelectBestJob({"a": train.on_checkpoint(evaluate, name="dev")}, "max", key="bleu").job_id(),
        sis_hash(train.checkpoint(100)),
        sis_hash(train.last_checkpoint),
    ]
    assert ids == [
        "sisyphus/jobs/SelectBestJob.dhCNHWpK59f9",
        "sisyphus/jobs/SelectBestJob.lKzFswiE6vt8",
        "0DdbttxuqXuE",
        "gTyPuaR3yH3F",
    ]
    assert SelectBestJob([results]) is SelectBestJob(results)


def test_functions_of_a_loop_keep_their_own_values_and_ids():
    train = started()
    collections = []
    for data in ("dev", "test"):
        collections.append(train.on_checkpoint(lambda step, path: evaluate(step, path, data)))  # noqa: B023
    save(train, 1)
    assert sorted(job._sis_kwargs["y"] for job in tk.sis_graph.jobs() if job is not train) == ["dev", "test"]
    assert SelectBestJob(collections[0]) is not SelectBestJob(collections[1])


def test_a_function_registered_twice_is_one_collection():
    train = started()
    assert train.on_checkpoint(evaluate) is train.on_checkpoint(evaluate)


def test_a_function_without_an_identity_works_but_needs_a_name_to_be_selected_from():
    train, lock = started(), threading.Lock()
    train.on_checkpoint(lambda step, path: evaluate(step, path, "dev"))
    twin = train.on_checkpoint(lambda step, path: evaluate(step, path, "test"))
    unhashable = train.on_checkpoint(lambda step, path: lock and evaluate(step, path, "other"))
    save(train, 1)
    assert len(tk.sis_graph.jobs()) == 4
    for collection, cause in ((twin, "nothing but its code"), (unhashable, "cannot be hashed")):
        with pytest.raises(UserError, match=f'{cause}.*name="dev"'):
            SelectBestJob(collection)
    SelectBestJob(train.on_checkpoint(lambda step, path: lock, name="locked"))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda train: train.checkpoint(-1), "use last_checkpoint"),
        (lambda train: train.checkpoint("5"), "whole number"),
        (lambda train: train.on_checkpoint(lambda checkpoint: None), "a step and a checkpoint"),
        (lambda train: train.on_checkpoint(Step), "a step and a checkpoint"),
        (lambda train: train.on_checkpoint(evaluate).join_right("x"), "is no folder"),
        (lambda train: SelectBestJob(train.out_dir), "what on_checkpoint returns"),
        (lambda train: SelectBestJob([]), "what on_checkpoint returns"),
        (lambda train: SelectBestJob(train.on_checkpoint(evaluate), "best"), "no mode 'best'"),
    ],
)
def test_mistakes_are_explained(mistake, message):
    with pytest.raises(UserError, match=message):
        mistake(TrainingJob("train.py"))


@pytest.mark.parametrize(
    ("scores", "message"),
    [
        ({1: float("nan"), 2: "nan"}, "every score is NaN"),
        ({1: None, 2: None}, "nothing to select from"),
        ({1: {"loss": 1}, 2: 2}, "Pick one entry with key="),
        ({1: 1, 2: 2, 3: 0}, "step 3, was pruned"),
    ],
)
def test_a_selection_that_is_impossible_says_why(scores, message):
    train = started()
    files = {step: save(train, step) for step in scores}
    best = SelectBestJob(train.on_checkpoint(lambda step, path: scores[step]))
    train._keep_checkpoints(final=True)
    if 3 in files:
        shutil.rmtree(files[3].parent)
    finish(train)
    best._sis_runnable()
    best._sis_setup_directory()
    with pytest.raises(UserError, match=message):
        best.run()


def test_a_checkpoint_that_is_one_file_is_available_once_whole_and_kept_under_the_usual_name():
    train = started(LIGHTNING)
    kept_copies.pin(folder_of(train).path, "a job", 5)
    path = train.checkpoint(5)
    file = save(train, 5)
    file.write_text("")
    train._keep_checkpoints(final=False)
    assert not path.available()
    save(train, 5)
    train._keep_checkpoints(final=False)
    file.unlink()
    assert path.available() and not train.last_checkpoint.available()
    saved = pickle.loads(pickle.dumps(path))
    assert str(saved).endswith("/output/checkpoints/step-5") and pathlib.Path(saved).read_text() == "weights 5"


def test_asking_for_a_pinned_checkpoint_writes_nothing_and_securing_it_keeps_it():
    train = started()
    path, results = train.checkpoint(1), train.on_checkpoint(evaluate)
    for one in (path, results):
        one.hold_for(Step(one), tk.sis_graph)
    file, folder = save(train, 1), pathlib.Path(folder_of(train).path)
    before = set(folder.rglob("*"))
    assert path.available() and not results.available() and len(tk.sis_graph.jobs()) == 2
    assert set(folder.rglob("*")) == before
    path.secure()
    shutil.rmtree(file.parent)
    assert path.available() and pathlib.Path(path, "weights").read_text() == "weights 1"


def test_a_training_that_finished_without_a_keeper_offers_its_checkpoints():
    train = started(LIGHTNING)
    save(train, 9), save(train, 10)
    finish(train)
    assert [pathlib.Path(path).read_text() for path in (train.checkpoint(9), train.last_checkpoint)] == [
        "weights 9",
        "weights 10",
    ]


def test_a_checkpoint_that_is_pruned_while_it_is_linked_is_not_kept_in_part(monkeypatch):
    train = started()
    file = save(train, 1)
    file.with_name("optimizer").write_text("moments")
    kept_copies.pin(folder_of(train).path, "a job", 1)
    link = os.link

    def link_then_prune(source, target):
        link(source, target)
        if "step-1" in source:
            shutil.rmtree(file.parent)

    monkeypatch.setattr(os, "link", link_then_prune)
    train._keep_checkpoints(final=False)
    assert not train.checkpoint(1).available()


@pytest.mark.parametrize(("code", "is_kept"), [(errno.EXDEV, True), (errno.ENOSPC, False)])
def test_a_checkpoint_that_cannot_be_linked_is_copied_and_a_full_disk_ends_no_training(
    monkeypatch, caplog, code, is_kept
):
    train = started()
    file = save(train, 1)
    kept_copies.pin(folder_of(train).path, "a job", 1)
    link = os.link

    def refuse(source, target):
        if "step-1" in source:
            raise OSError(code, os.strerror(code))
        link(source, target)

    monkeypatch.setattr(os, "link", refuse)
    train._keep_checkpoints(final=False)
    shutil.rmtree(file.parent)
    assert train.checkpoint(1).available() == is_kept
    assert ("cannot be kept" in caplog.text) != is_kept


@pytest.mark.parametrize("pattern", [None, LIGHTNING])
def test_a_fresh_start_moves_checkpoints_and_copies_aside_and_says_how_many(pattern, caplog):
    train = started(pattern)
    folder = folder_of(train).path
    train._start_afresh()
    assert not caplog.text
    kept_copies.pin(folder, "a job")
    first = save(train, 1)
    save(train, 2)
    train._keep_checkpoints(final=True)
    first.unlink() if pattern else shutil.rmtree(first.parent)
    series = kept_copies.series_of(folder)
    train._start_afresh()
    assert "moved 2 old checkpoints to output/" in caplog.text
    assert not train.checkpoint(1).available() and not train.checkpoint(2).available()
    assert os.listdir(train.checkpoint_dir) == [] and kept_copies.series_of(folder) not in (series, None)
    (aside,) = pathlib.Path(folder).glob("output/*.aside.0001")
    assert {file.read_text() for file in aside.rglob("*") if file.is_file()} >= {"weights 1", "weights 2"}


def test_clean_up_of_a_finished_training_leaves_its_pins():
    train = started()
    kept_copies.pin(folder_of(train).path, "a job", 1)
    finish(train)
    train._sis_cleanup()
    assert folder_of(train).has_archive() and kept_copies.pinned(folder_of(train).path, [1, 2]) == {1}


def test_the_live_view_shows_the_latest_metrics():
    train = started()
    for step, loss in ((1, 3.0), (2, 2.34567)):
        metrics_file.append(metrics_file.file_of(folder_of(train).path), step, {"loss": loss, "lr": 0.001})
    steps = Steps([1])
    steps.set(1, Status("running"))
    assert activity_of(tasks_of(train)[0], steps).text == "loss 2.346, lr 0.001"
