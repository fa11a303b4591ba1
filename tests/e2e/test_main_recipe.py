"""The checkout's own config.py, on a copy, with few steps."""

import os
import re
import shutil
from pydoc_data.topics import topics
from xml.etree import ElementTree

import pytest
from support.harness import ROOT

from sisyphus.training import RecoverInfo

EVERYTHING = {
    "SplitText",
    "TrainingJob",
    "EvaluateModel",
    "UnigramBaseline",
    "WriteReport",
    "SelectBestJob",
    "WritePage",
}
TEXT = "\n".join(topics.values()).encode()


@pytest.fixture
def demo(setup):
    for name in ("config.py", "settings.py"):
        shutil.copy(ROOT / name, setup / name)
    shutil.copytree(ROOT / "recipes", setup / "recipes", ignore=shutil.ignore_patterns("__pycache__"))
    return setup


def run(demo, text, status=0):
    """The classes of the jobs whose tasks ran, and the manager's output."""
    before = claims(demo)
    output = demo.sis("manager", "config.py", env={"TEXT": text, "CUDA_VISIBLE_DEVICES": ""}, status=status)
    return {claim.parents[2].name.partition(".")[0] for claim in claims(demo) - before}, output


def claims(demo):
    return set(demo.path.glob("work/**/.uphill/*/claim.*"))


def set_hyperparameter(demo, name, value):
    config, count = re.subn(rf"\b{name}=\d+", f"{name}={value}", (demo / "config.py").read_text())
    assert count == 1
    demo.write("config.py", config)


def scores(demo):
    report = (demo / "output/report.txt").read_text(encoding="utf-8")
    assert report.partition("Sample:\n")[2].strip()
    return [float(number) for number in re.findall(r"([\d.]+) bits per byte", report)]


@pytest.mark.timeout(600)
def test_the_model_beats_the_baseline_and_each_change_reruns_just_what_it_affects(demo):
    name = os.fsdecode(b"my texts/caf\xe9 'one' $HOME.txt")
    demo.write(name).write_bytes(TEXT)
    set_hyperparameter(demo, "steps", 250)
    set_hyperparameter(demo, "batch_size", 256)
    assert run(demo, name)[0] == EVERYTHING
    model, baseline = scores(demo)
    assert model < baseline - 1
    for rank in (0, 1):
        assert f"rank {rank} of 2 on cpu" in (demo / f"alias/train/log.run.1.rank{rank}").read_text()

    page = (demo / "output/report.html").read_text(encoding="utf-8")
    picture = ElementTree.fromstring(page[page.index("<svg") : page.index("</svg>") + len("</svg>")])
    heights = [float(dot.get("cy")) for dot in picture.findall("{*}circle")]
    assert len(heights) == 3
    assert heights == sorted(heights)  # it goes down
    assert len(picture.find("{*}polyline").get("points").split()) == 250 // 3
    assert "that of step 250" in page
    assert RecoverInfo.read(demo / "output/best_checkpoint").last_step.global_step == 250

    assert run(demo, name)[0] == set()
    shutil.copy(demo / name, demo / "renamed.txt")
    assert run(demo, "renamed.txt")[0] == set()

    set_hyperparameter(demo, "steps", 1)
    assert run(demo, name)[0] == EVERYTHING - {"SplitText", "UnigramBaseline"}
    assert scores(demo)[0] > model

    (demo / name).write_bytes(TEXT[:1800] + bytes(range(256)))  # about the shortest allowed, and not UTF-8
    assert run(demo, name)[0] == EVERYTHING
    assert scores(demo)[1] > baseline


@pytest.mark.parametrize(
    ("name", "complaint"),
    [
        ("missing.txt", "does not exist"),
        ("empty.txt", "is empty"),
        ("short.txt", "is too short, with 6 bytes"),
        ("recipes", "is not a file"),
    ],
)
def test_an_unusable_text_gets_one_clear_line_and_starts_nothing(demo, name, complaint):
    demo.write("empty.txt")
    demo.write("short.txt", "Hello.")
    ran, output = run(demo, name, status=1)
    assert ran == set()
    (line,) = output.splitlines()
    assert f"The text {name} {complaint}" in line


def test_the_default_text_is_the_python_manual(demo):
    demo.write("text.py", "from recipes.language_model import *\nfrom sisyphus import tk\n")
    with (demo / "text.py").open("a") as config:
        config.write("def py():\n    tk.register_output('text', python_manual())\n")
    demo.sis("manager", "text.py")
    text = (demo / "output/text").read_text(encoding="utf-8")
    assert len(text) > 100_000
    assert 'The "assert" statement' in text


@pytest.mark.parametrize(("visible", "per_node"), [("", 0), ("0", 0), ("0,1", 1), ("0,1,2,3", 1)])
def test_training_asks_for_gpus_where_the_engine_has_one_for_each_node(demo, visible, per_node):
    code = """
        from sisyphus import tk
        from recipes.language_model import *
        model, _ = language_model(python_manual(), Hyperparameters(1, 1, 1, 2, 0.1), nodes=2)
        print(model.creator.rqmt["gpu"])
    """
    assert demo.python(code, env={"CUDA_VISIBLE_DEVICES": visible}) == f"{per_node}\n"
