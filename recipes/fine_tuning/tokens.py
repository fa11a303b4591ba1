"""The text, as the model's tokens."""

import array
from collections.abc import Iterator

from recipes.language_model import text_file
from recipes.language_model.text import SplitText
from sisyphus import Job, Task, tk

HELD_OUT_SHARE = 0.2
CHARACTERS_AT_ONCE = 100_000


def utf8_file(name: str) -> tk.Path:
    text = text_file(name)
    with open(name, "rb") as file:
        for number, line in enumerate(file, 1):
            try:
                line.decode()
            except UnicodeDecodeError:
                raise SystemExit(
                    f"The text {name} is not UTF-8, as line {number} shows. Convert it, for example with iconv."
                ) from None
    return text


class Tokenise(Job):
    """Makes three tensors with a row of tokens for each example: to train on, to pick a run by, and to report on."""

    def __init__(self, model: tk.Path, text: tk.Path, context: int, most_held_out_rows: int) -> None:
        split = SplitText(text, HELD_OUT_SHARE)
        halves = SplitText(split.out_held_out, 0.5)
        self.model = model
        self.train, self.dev, self.test = split.out_train, halves.out_train, halves.out_held_out
        self.context = context
        self.most_held_out_rows = most_held_out_rows
        self.rqmt = {"cpu": 1, "mem": 2, "time": 1}
        self.out_train = self.output_path("train.pt")
        self.out_dev = self.output_path("dev.pt")
        self.out_test = self.output_path("test.pt")

    def tasks(self) -> Iterator[Task]:
        yield Task("run", resume="run", rqmt=self.rqmt)

    def run(self) -> None:
        import torch
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(str(self.model))

        def rows(text: tk.Path) -> torch.Tensor:
            tokens = array.array("i")
            with open(text, encoding="utf-8", errors="ignore") as file:  # the split may have cut a character
                while piece := file.read(CHARACTERS_AT_ONCE):
                    tokens.extend(tokenizer.encode(piece, add_special_tokens=False, verbose=False))
            if len(tokens) < 2:
                raise ValueError(
                    f"The tokenizer finds only {len(tokens)} tokens in {text}, which is a part of the text. "
                    "Name a text with more words."
                )
            width = min(self.context, len(tokens))
            return torch.frombuffer(tokens, dtype=torch.int32).unfold(0, width, width)

        torch.save(rows(self.train), str(self.out_train))
        for text, out in ((self.dev, self.out_dev), (self.test, self.out_test)):
            held_out = rows(text)
            evenly = torch.linspace(0, len(held_out) - 1, min(len(held_out), self.most_held_out_rows))
            torch.save(held_out[evenly.round().long()], str(out))
