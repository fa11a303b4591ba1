"""Which names look secret, and how their values are hidden."""

import pytest

from sisyphus.base.masking import looks_secret, masked, masked_command, masked_text

SECRET = (
    "HF_TOKEN token --hf-token WANDB_API_KEY apiKey AWS_SECRET_ACCESS_KEY PGPASSWORD SLURM_JWT OPENAI_KEY SIS_NOTIFY"
)
PLAIN = "TOKENIZERS_PARALLELISM HF_TOKEN_PATH max_tokens --eos-token pad_token key sort_key PATH author SSH_AUTH_SOCK"


@pytest.mark.parametrize("name", [*SECRET.split(), *PLAIN.split()])
def test_the_end_of_a_name_decides(name):
    assert looks_secret(name) == (name in SECRET.split())


def test_values_are_hidden_in_mappings_commands_and_scripts():
    assert masked({"HF_TOKEN": "x", "SEED": 1}) == {"HF_TOKEN": "***", "SEED": 1}
    command = [
        "env",
        "A_TOKEN=x y",
        "run",
        "--api-key",
        "x",
        "--token=x",
        "--use-auth",
        "--lr",
        "1",
        "-v",
        "A=1,B_KEY=x",
    ]
    assert masked_command(command) == [
        *("env", "A_TOKEN=***", "run", "--api-key", "***", "--token=***", "--use-auth", "--lr", "1"),
        *("-v", "A=1,B_KEY=***"),
    ]
    script = "export A=1 HF_TOKEN='x '\"'\"'y'\nexec env PASSWORD=x sis"
    assert masked_text(script) == "export A=1 HF_TOKEN=***\nexec env PASSWORD=*** sis"
    assert masked_text("a=1," * 2000 + "token=x").endswith("a=1,token=***")
