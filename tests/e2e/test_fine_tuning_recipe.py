"""recipes/fine_tuning, on a copy, with a tiny model and no network."""

import json
import re
import shutil
from pydoc_data.topics import topics

import pytest
from support.harness import ROOT

from sisyphus.training import read_metrics

CONFIG = "recipes/fine_tuning/config.py"
TEXT = "\n".join(topics.values())
TINY_MODEL = """
    from tokenizers import ByteLevelBPETokenizer
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast, set_seed

    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([], vocab_size=256, show_progress=False)
    tokenizer.save("tokenizer.json")
    PreTrainedTokenizerFast(tokenizer_file="tokenizer.json").save_pretrained({folder!r})
    set_seed(0)
    config = GPT2Config(vocab_size=256, n_positions=64, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    GPT2LMHeadModel(config).save_pretrained({folder!r})
"""


@pytest.fixture
def lab(setup):
    shutil.copytree(ROOT / "recipes", setup / "recipes", ignore=shutil.ignore_patterns("__pycache__"))
    setup.write("settings.py", (ROOT / "settings.py").read_text() + "DEFAULT_ENVIRONMENT_SET['HF_HUB_OFFLINE'] = '1'\n")
    setup.write("my.txt", TEXT[:5000])
    setup.env = {"TEXT": "my.txt", "MODEL": "", "CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}
    return setup


@pytest.mark.slow
@pytest.mark.timeout(1500)
def test_after_a_failed_download_the_best_rate_goes_on_and_beats_the_untuned_model(lab):
    name = "my texts/café 'one' $HOME.txt"
    start = TEXT.encode("ascii", "ignore")
    lab.write(name).write_bytes(start[:1599] + "€".encode() + start[:398])  # the shortest, and split inside the €
    config, count = re.subn(r"learning_rates=\(.*?\)", "learning_rates=(1e-5, 1e-2)", (lab / CONFIG).read_text())
    assert count == 1
    lab.write(CONFIG, config)
    lab.env |= {"TEXT": name, "MODEL": "lab/tiny"}

    assert "Cannot load the model lab/tiny. Check its name" in lab.sis("manager", CONFIG, status=1)

    commit = "0" * 40
    lab.write("cache/models--lab--tiny/refs/main", commit)
    lab.python(TINY_MODEL.format(folder=f"cache/models--lab--tiny/snapshots/{commit}"))
    lab.env["HF_HUB_CACHE"] = str(lab / "cache")
    lab.sis("retry", "fine_tuning/fetch", CONFIG)
    lab.start("manager", CONFIG).wait(timeout_s=1200)

    report = (lab / "output/fine_tuning/report.txt").read_text(encoding="utf-8")
    assert "picked lr0.01" in report and "Sample, tuned:" in report and "not helped" not in report
    losses = {model: float(loss) for model, loss in re.findall(r"(\w+): +loss ([\d.]+)", report)}
    assert losses["untuned"] == pytest.approx(5.55, abs=0.1)  # it guesses among 256 tokens
    assert losses["tuned"] < losses["untuned"] - 1
    for rate, steps in (("1e-05", [15]), ("0.01", [15, 30, 45, 60])):
        assert list(read_metrics(lab / f"alias/fine_tuning/train/lr{rate}/output/metrics.jsonl")["eval_loss"]) == steps
    assert (lab / "output/fine_tuning/model/model.safetensors").exists()


@pytest.mark.parametrize(
    ("variable", "value", "complaint"),
    [
        ("TEXT", "missing.txt", "The text missing.txt does not exist"),
        ("TEXT", "short.txt", "The text short.txt is too short"),
        ("TEXT", "latin.txt", "The text latin.txt is not UTF-8, as line 2 shows"),
        ("MODEL", "./missing", "The model ./missing does not exist"),
        ("MODEL", "recipes", "The model recipes is no folder with a config.json"),
    ],
)
def test_an_unusable_text_or_model_gets_one_clear_line_and_starts_nothing(lab, variable, value, complaint):
    lab.write("short.txt", "Hello.")
    (lab / "latin.txt").write_bytes(b"Menu\n" + b"caf\xe9\n" * 500)
    (line,) = lab.sis("manager", CONFIG, env={variable: value}, status=1).splitlines()
    assert complaint in line
    assert lab.submit_logs() == []


def test_the_download_gets_the_users_variables_and_the_job_does_not_store_them(lab):
    code = """
        import os, pickle
        from recipes.fine_tuning import pretrained_model

        job = pretrained_model("lab/tiny").creator
        assert b"ecret" not in pickle.dumps(job)
        env = job._sis_environment.applied_to(os.environ, {})
        print(*(env.get(name) for name in ("HF_TOKEN", "https_proxy", "NO_PROXY", "OTHER")))
    """
    env = {"HF_TOKEN": "$ecret", "https_proxy": "http://me:secret@127.0.0.1:1", "NO_PROXY": "here", "OTHER": "1"}
    assert lab.python(code, env=env) == "$ecret http://me:secret@127.0.0.1:1 here None\n"


def test_new_weights_in_a_folder_make_a_new_job(lab):
    code = "from recipes.fine_tuning import *; print(pretrained_model('my model').creator.job_id())"
    lab.write("my model/config.json", "{}")
    before = lab.python(code)
    assert lab.python(code) == before
    lab.write("my model/model.safetensors", "other weights")
    assert lab.python(code) != before


@pytest.mark.parametrize(("visible", "gpus"), [("", 0), ("0,1", 1)])
def test_each_run_takes_a_gpu_where_there_is_one(lab, visible, gpus):
    plan = json.loads(lab.sis("plan", "--json", CONFIG, env={"CUDA_VISIBLE_DEVICES": visible}))
    runs = [one for one in plan["submissions"] if "TrainingJob" in one["job"]]
    assert [run["rqmt"].get("gpu", 0) for run in runs] == [gpus] * 3
    assert all(run["program"][-2:] == ["--use_cpu", str(not gpus)] for run in runs)
