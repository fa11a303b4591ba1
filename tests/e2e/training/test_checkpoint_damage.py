"""Checkpoints of sisyphus.training whose files have their sizes, but not their content."""

import json
import os
import shutil

import pytest
import xxhash
from support import ranks
from support.training_lab import prepare, runs

from sisyphus.base.errors import UserError
from sisyphus.checkpoints import kept_copies, wholeness
from sisyphus.checkpoints.kept_copies import KeptCheckpoints
from sisyphus.store.records import CheckpointLayout
from sisyphus.training import RecoverInfo

FILES = [
    "model/__0_0.distcp",
    "model/__1_0.distcp",
    "model/.metadata",
    "notes/__0_0.distcp",
    "notes/.metadata",
    "recover_info.json",
    "uphill.whole",
]
SHARD = FILES[1]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    ranks.run(folder, 2, "count_up", total=len(FILES) + 1)
    return folder / "checkpoints"


def copy(saved, folder, steps):
    for step in steps:
        shutil.copytree(saved / f"step-{step}", folder / f"step-{step}")
    return folder


def spoil(file):
    """Zeros in its middle, which in a shard is inside the tensor."""
    size = file.stat().st_size
    with open(file, "r+b") as opened:
        opened.seek(size // 3)
        opened.write(bytes(min(4096, size // 3)))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("size", [1, 2, 3])
def test_all_ranks_fall_back_past_damage_in_any_file_at_any_world_size(tmp_path, saved, size):
    folder = copy(saved, tmp_path / "checkpoints", range(1, len(FILES) + 2))
    for step, name in enumerate(FILES, 2):
        spoil(folder / f"step-{step}" / name)
    results = ranks.run(tmp_path, size, "count_up", total=0)
    assert [rank.result for rank in results] == [(1, [1], [1])] * size
    for step, name in enumerate(FILES, 2):
        assert f"step-{step}: {name} " in results[0].log
        assert (tmp_path / f"checkpoints.aside.0001/step-{step}" / name).exists()
    assert os.listdir(folder) == ["step-1"]


def test_with_all_damaged_it_neither_starts_over_nor_moves_anything(tmp_path, saved):
    folder = copy(saved, tmp_path / "checkpoints", [1, 2])
    spoil(folder / "step-1/uphill.whole")
    spoil(folder / "step-2" / SHARD)
    before = contents(folder)
    for rank in ranks.run(tmp_path, 2, "count_up", total=3, env={"UPHILL_INIT_FROM": saved / "step-1"}, status=1):
        assert f"(step-2: {SHARD} does not match its checksum; step-1: uphill.whole is damaged)" in rank.log
    assert contents(folder) == before


def test_a_job_whose_checkpoints_are_all_visibly_damaged_does_not_start_afresh(setup, saved):
    script = f"""
    import shutil
    tell()
    shutil.copytree("{saved}/step-1", f"{{CHECKPOINTS}}/step-1")
    os.truncate(f"{{CHECKPOINTS}}/step-1/{SHARD}", 9)
    sys.exit(1)
    """
    prepare(setup, "recover=Recovery(retries=1, after=0)", script)
    assert f"is damaged (step-1: {SHARD} has 9 bytes" in setup.manager(status=1)
    assert runs(setup) == 1


def test_another_jobs_damaged_checkpoint_is_an_error_that_names_the_file_and_it_stays(tmp_path, saved):
    folder = copy(saved, tmp_path / "other/output/checkpoints", [1, 2])
    spoil(folder / "step-2" / SHARD)
    before = contents(tmp_path / "other")
    continued = ranks.run(tmp_path / "a", 2, "count_up", total=3, env={"UPHILL_INIT_FROM": folder / "step-2"}, status=1)
    evaluated = ranks.run(tmp_path / "b", 1, "evaluate_count", path=folder / "step-2", status=1)
    for rank in [*continued, *evaluated]:
        assert f"{folder}/step-2 cannot be loaded: {SHARD} does not match its checksum" in rank.log
    assert contents(tmp_path / "other") == before


def test_an_evaluation_does_not_mind_damage_in_a_role_that_it_leaves_out(tmp_path, saved):
    spoil(copy(saved, tmp_path, [2]) / "step-2/notes/__0_0.distcp")
    assert ranks.run(tmp_path, 1, "evaluate_count", path="step-2")[0].result == [2]


def test_ranks_that_evaluate_different_checkpoints_each_have_theirs_checked(tmp_path, saved):
    copy(saved, tmp_path, [1, 2])
    assert [rank.result for rank in ranks.run(tmp_path, 2, "evaluate_a_step_each")] == [[1], [2]]
    spoil(tmp_path / "step-2" / FILES[0])
    assert f"step-2 cannot be loaded: {FILES[0]}" in ranks.run(tmp_path, 2, "evaluate_a_step_each", status=1)[1].log


def test_recover_info_that_still_parses_is_checked_too(tmp_path, saved):
    file = copy(saved, tmp_path, [2]) / "step-2/recover_info.json"
    file.write_text(file.read_text().replace('"global_step": 3', '"global_step": 7'))
    with pytest.raises(UserError, match=r"recover_info\.json does not match its checksum"):
        RecoverInfo.read(file.parent)


def test_a_record_that_has_lost_a_files_checksums_is_damaged(tmp_path, saved):
    file = copy(saved, tmp_path, [2]) / "step-2/uphill.whole"
    record = json.loads(file.read_text())
    record["checksums"][SHARD] = []
    file.write_text(json.dumps(record))
    with pytest.raises(UserError, match=r"uphill\.whole is damaged"):
        RecoverInfo.read(file.parent)


def test_a_read_error_on_one_rank_stops_all_and_is_no_damage(tmp_path, saved):
    folder = copy(saved, tmp_path / "checkpoints", [1, 2])
    for rank in ranks.run(tmp_path, 2, "count_up_with_a_failing_disk", total=3, status=1):
        assert "distcp could not be read: Input/output error" in rank.log
    assert sorted(os.listdir(folder)) == ["step-1", "step-2"]


def test_the_kept_copy_of_a_damaged_checkpoint_does_not_pass_for_the_step(tmp_path, saved):
    folder = copy(saved, tmp_path / "output/checkpoints", [1, 2])
    kept, env = KeptCheckpoints(str(tmp_path), CheckpointLayout()), {"UPHILL_CHECKPOINT_DIR": folder}
    kept_copies.pin(str(tmp_path), "evaluation", 2)
    kept.catch_up()
    spoil(folder / "step-2" / SHARD)
    ranks.run(tmp_path, 1, "count_up", total=0, env=env)
    assert (kept.has(2), kept.ever_whole()) == (False, {1})
    ranks.run(tmp_path, 1, "count_up", total=2, env=env)
    kept.catch_up()
    assert ranks.run(tmp_path, 1, "evaluate_count", path="output/checkpoints.kept/step-2")[0].result == [2]


def test_a_large_file_has_a_checksum_for_each_64_mib_however_it_was_written(tmp_path):
    block, data = 64 * 1024**2, bytearray(os.urandom(1024**2) * 65)
    hasher = wholeness.Hasher()
    for piece in (data[:5], b"", data[5 : block + 3], data[block + 3 :]):
        hasher.update(piece)
    assert hasher.checksums() == [xxhash.xxh3_64_hexdigest(data[:block]), xxhash.xxh3_64_hexdigest(data[block:])]
    blocks = wholeness.blocks("large", len(data), hasher.checksums())
    (tmp_path / "large").write_bytes(data)
    assert wholeness.damage(str(tmp_path), blocks) == ""
    data[-1] ^= 1
    (tmp_path / "large").write_bytes(data)
    assert wholeness.damage(str(tmp_path), blocks) == "large does not match its checksum"
