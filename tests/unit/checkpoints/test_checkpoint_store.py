"""Telling whole checkpoints from broken ones, pins and metrics: all by files alone."""

import io
import json
import math
import zipfile

import pytest

from sisyphus.base.errors import UserError
from sisyphus.checkpoints import finding, kept_copies
from sisyphus.checkpoints.kept_copies import KeptCheckpoints
from sisyphus.jobs import CheckpointPattern
from sisyphus.store import metrics_file
from sisyphus.store.records import CheckpointLayout

OURS = CheckpointLayout()


def for_two_ranks(named):
    return CheckpointLayout(named.pattern, named.complete, world_size=2)


TRAINER = for_two_ranks(CheckpointPattern("checkpoint-{step}", complete=["trainer_state.json", "rng_state_{rank}.pth"]))
LIGHTNING = for_two_ranks(CheckpointPattern("logs/version_*/epoch=*-step={step}.ckpt"))


def zipped():
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("data.pkl", "weights" * 50)
    return buffer.getvalue()


HEADER = json.dumps({"__metadata__": {}, "w": {"dtype": "U8", "shape": [4], "data_offsets": [0, 4]}}).encode()
TRAINER_FILES = {
    "model.safetensors": len(HEADER).to_bytes(8, "little") + HEADER + b"1234",
    "optimizer.pt": zipped(),
    "rng_state_0.pth": zipped(),
    "rng_state_1.pth": zipped(),
    "trainer_state.json": b'{"log": [{"step": 1}]}',
}


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def flaws(job, layout):
    return [(one.step, one.flaw) for one in finding.checkpoints(str(job), layout)]


def test_a_plain_step_folder_is_whole_by_its_name_and_one_of_ours_only_by_its_marker(tmp_path):
    folder = tmp_path / "output/checkpoints"
    marker = json.dumps({"format": 1, "sizes": {"model/0": 3, "critic/0": 3}}).encode()
    whole = {"uphill.begun": b"", "uphill.whole": marker, "model/0": b"abc", "critic/0": b"abc"}
    (folder / "step-9").mkdir(parents=True)
    (folder / "step-99.tmp").mkdir()
    write(folder / "step-10", whole)
    write(folder / "step-20", whole | {"critic/0": b""})
    (write(folder / "step-30", whole) / "model/0").unlink()
    write(folder / "step-40", {"uphill.begun": b""})
    assert flaws(tmp_path, OURS) == [
        (40, "its save did not finish"),
        (30, "step-30/model/0 is missing"),
        (20, "critic/0 has 0 bytes instead of 3"),
        (10, ""),
        (9, ""),
    ]
    assert finding.newest_whole(str(tmp_path), OURS) == (10, str(folder / "step-10"), "")
    assert finding.whole_at(str(tmp_path), OURS, 20) is None
    assert finding.whole_at(str(tmp_path), OURS, 9).path == str(folder / "step-9")


@pytest.mark.parametrize("name", TRAINER_FILES)
def test_a_file_cut_at_any_byte_spoils_a_users_checkpoint(tmp_path, name):
    write(tmp_path / "output/out/checkpoint-100", TRAINER_FILES | {"history.json": b"{}\n{}\n", "done": b""})
    for length in range(len(TRAINER_FILES[name])):
        write(tmp_path / "output/out/checkpoint-200", TRAINER_FILES | {name: TRAINER_FILES[name][:length]})
        assert flaws(tmp_path, TRAINER) == [(200, f"{name} is cut short"), (100, "")]


def test_a_users_checkpoint_needs_the_file_of_every_rank(tmp_path):
    (write(tmp_path / "output/out/checkpoint-5", TRAINER_FILES) / "rng_state_1.pth").unlink()
    assert flaws(tmp_path, TRAINER) == [(5, "rng_state_1.pth is missing")]
    assert flaws(tmp_path, for_two_ranks(CheckpointPattern("checkpoint-{step:04d}", "*.safetensors"))) == [(5, "")]


def test_broken_files_make_way_for_a_restart_and_all_for_a_fresh_start(tmp_path):
    old, cut = "logs/version_0/epoch=12-step=90.ckpt", "logs/version_1/epoch=13-step=100.ckpt"
    write(tmp_path / "output/out", {old: zipped(), cut: zipped()[:-30], "logs/version_1/last.ckpt": b""})
    metrics_file.append(metrics_file.file_of(str(tmp_path)), 1, {"loss": 1})
    assert flaws(tmp_path, LIGHTNING) == [(100, "it is cut short"), (90, "")]

    broken, aside = finding.set_aside_broken(str(tmp_path), LIGHTNING)
    assert ([one.step for one in broken], aside) == ([100], str(tmp_path / "output/out.aside.0001"))
    assert finding.set_aside_broken(str(tmp_path), LIGHTNING) == ([], "")

    assert KeptCheckpoints(str(tmp_path), LIGHTNING).set_aside() == (1, str(tmp_path / "output/out.aside.0002"))
    assert (tmp_path / "output/out.aside.0002" / old).read_bytes() == zipped()
    assert (tmp_path / "output/out.aside.0002/metrics.jsonl").exists()
    assert KeptCheckpoints(str(tmp_path), LIGHTNING).set_aside() == (0, "")


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["last.ckpt"], "exactly once"),
        (["{step}/{step}"], "exactly once"),
        (["{epoch}-{step}"], r"holds \{epoch\}"),
        (["ckpt-{step"], "unusable braces"),
        (["/scratch/{step}"], "inside out_dir"),
        (["../{step}"], "inside out_dir"),
        ([None], "not a string"),
        (["{step}", "state-{step}"], r"only \{rank\}"),
        (["{step}", ""], "names nothing"),
    ],
)
def test_an_unusable_pattern_is_refused(arguments, complaint):
    with pytest.raises(UserError, match=complaint):
        CheckpointPattern(*arguments)


def test_a_step_stays_pinned_until_each_holder_has_released_it(tmp_path):
    job, steps = str(tmp_path), [1, 2, 3]
    kept_copies.pin(job, "lab/Evaluate.a", 2)
    assert kept_copies.pinned(job, steps) == {2}
    kept_copies.pin(job, "selection")
    kept_copies.unpin(job, "selection", 1)
    kept_copies.unpin(job, "selection", 2)
    assert kept_copies.pinned(job, steps) == {2, 3}
    kept_copies.unpin(job, "lab/Evaluate.a", 2)
    assert kept_copies.pinned(job, steps) == {3}
    kept_copies.unpin(job, "selection")
    assert kept_copies.pinned(job, steps) == set()


def test_metrics_are_those_of_the_run_that_counts_after_restarts_and_a_torn_line(tmp_path):
    path = str(tmp_path / "metrics.jsonl")
    assert metrics_file.curves(path) == metrics_file.latest(path) == {}
    for step in (1, 2, 3, 4):
        metrics_file.append(path, step, {"loss": step, "score": step})
    with open(path, "a") as file:
        file.write('{"format": 1, "step": 5, "ti')
    metrics_file.rewind(path, 3)
    metrics_file.append(path, 2, {"loss": math.inf})
    curves = {name: [point[:2] for point in points] for name, points in metrics_file.curves(path).items()}
    assert curves == {"loss": [(1, 1), (2, math.inf)], "score": [(1, 1), (2, 2), (3, 3)]}
    assert {name: point[:2] for name, point in metrics_file.latest(path).items()} == {
        "loss": (2, math.inf),
        "score": (3, 3),
    }
    assert "Infinity" not in (tmp_path / "metrics.jsonl").read_text()
