"""The model to start from."""

import os
from collections.abc import Iterator
from pathlib import Path

from sisyphus import Job, Task, tk

# Besides HF_* and *_proxy, these tell a download whom to trust and where its cache is.
DOWNLOAD_VARIABLES = {"CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "SSL_CERT_DIR", "SSL_CERT_FILE", "XDG_CACHE_HOME"}


def pretrained_model(name: str) -> tk.Path:
    """`name` is a folder, or a model on the Hugging Face Hub."""
    is_path = os.path.exists(name) or name.startswith((".", "/", "~")) or name.count("/") > 1
    job = FetchModel(model_folder(name) if is_path else name)
    for variable in os.environ:
        if variable.startswith("HF_") or variable.lower().endswith("_proxy") or variable in DOWNLOAD_VARIABLES:
            # Tasks get a clean environment. Passed by name, a token or a password is not saved with the job.
            job.set_env(variable, f"${variable}", verbatim=False)
    job.add_alias("fine_tuning/fetch")
    return job.out


def model_folder(name: str) -> tk.Path:
    """Hashed by its files' sizes and times, since reading the weights would slow down every `sis` command."""
    folder = Path(os.path.expanduser(name)).absolute()
    if not (folder / "config.json").is_file():
        fault = "is no folder with a config.json" if folder.exists() else "does not exist"
        raise SystemExit(f"The model {name} {fault}. Name a folder from save_pretrained(), or a model on the Hub.")
    files = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in folder.iterdir() if file.is_file()]
    return tk.Path(str(folder), hash_overwrite=ascii(sorted(files)))


class FetchModel(Job):
    """The only job that needs the internet. As a mini task it runs beside the manager, and not on a cluster's node."""

    def __init__(self, source: str | tk.Path) -> None:
        self.source = source
        self.out = self.output_path("model", directory=True)

    def tasks(self) -> Iterator[Task]:
        yield Task("run", resume="run", mini_task=True)

    def run(self) -> None:
        from transformers import AutoModelForCausalLM, AutoTokenizer  # only here, so that the manager starts fast

        try:
            model = AutoModelForCausalLM.from_pretrained(str(self.source))
            tokenizer = AutoTokenizer.from_pretrained(str(self.source))
            if not tokenizer.encode("text", add_special_tokens=False):  # without its files, it is silently empty
                raise ValueError("It has no tokenizer.")
        except Exception as error:  # those of the HTTP client have no common base with the others
            remedy = (
                "Check its name, your connection, and HTTPS_PROXY and HF_TOKEN. Or set MODEL to a folder."
                if isinstance(self.source, str)
                else "The folder must hold a causal language model and its tokenizer."
            )
            cause = str(error).partition("\n")[0]
            raise RuntimeError(f"Cannot load the model {self.source}. {remedy} The cause: {cause}") from None
        model.save_pretrained(str(self.out))
        tokenizer.save_pretrained(str(self.out))
