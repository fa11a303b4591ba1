"""The quick ways to read metrics give what reading the whole file gives."""

import math
import random

import pytest

from sisyphus.store import metrics_file

NAMES = ["loss", "eval/loss", 'a"b: 1,', "größe", "rewind", "step", "top1", "top5"]


@pytest.mark.parametrize("seed", range(6))
def test_all_ways_of_reading_agree_after_rewinds_repeats_and_torn_lines(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(metrics_file, "_BLOCK", [7, 300][seed % 2])
    path, chance, step, logged = str(tmp_path / "metrics.jsonl"), random.Random(seed), 0, set()
    follower = metrics_file.Follower(path)
    for _ in range(60):
        step = max(0, step + chance.choice([1, 1, 2, 3, -4]))
        if chance.random() < 0.1:
            metrics_file.rewind(path, step)
        elif chance.random() < 0.1:
            with open(path, "a") as file:
                file.write('{"format": 1, "step": 5, "time": 1, "values": {"loss": 1')
        else:
            logged.update(names := chance.sample(NAMES, 2))
            metrics_file.append(path, step, {name: chance.choice([math.inf, chance.random()]) for name in names})
        whole, wanted = metrics_file.curves(path), chance.sample(NAMES, 3)
        assert {name: list(curve) for name, curve in follower.curves().items()} == whole
        assert metrics_file.curves(path, wanted) == {name: whole[name] for name in wanted if name in whole}
        assert metrics_file.latest(path, wanted) == {name: whole[name][-1] for name in wanted if name in whole}
        assert metrics_file.logged_names(path) == logged


def test_only_the_lines_that_matter_are_parsed(tmp_path, monkeypatch):
    path, parsed, parse = str(tmp_path / "metrics.jsonl"), [], metrics_file._parse
    metrics_file.append(path, 0, {"rare": 7})
    for step in range(1, 500):
        metrics_file.append(path, step, {"loss": 1 / step})
    follower = metrics_file.Follower(path, ["loss"])
    earlier = follower.curves()
    metrics_file.append(path, 500, {"loss": 0})

    monkeypatch.setattr(metrics_file, "_parse", lambda record: parsed.append(record) or parse(record))
    assert metrics_file.latest(path, ["rare"])["rare"].value == 7
    assert metrics_file.latest(path, ["loss"])["loss"].step == 500
    assert len(follower.curves()["loss"]) == 500
    assert len(parsed) == 3 and len(earlier["loss"]) == 499


def test_a_follower_starts_over_when_another_file_takes_the_place(tmp_path):
    path = tmp_path / "metrics.jsonl"
    follower = metrics_file.Follower(str(path))
    for name, steps in [("first", 3), ("longer", 5), ("shorter", 1)]:
        path.unlink(missing_ok=True)
        for step in range(steps):
            metrics_file.append(str(path), step, {name: step})
        assert {name: len(points) for name, points in follower.curves().items()} == {name: steps}
