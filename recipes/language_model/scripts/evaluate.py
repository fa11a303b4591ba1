"""Scores a text with a model or a checkpoint from train.py, and draws a sample."""

import argparse
import json
from pathlib import Path

import torch
from train import ByteModel, mean_bits, windows

from sisyphus import training

SAMPLE_BYTES = 400
TEMPERATURE = 0.7


def load(folder: Path) -> ByteModel:
    if (folder / "model.pt").exists():
        saved = torch.load(folder / "model.pt")
        model = ByteModel(**saved["shape"])
        model.load_state_dict(saved["weights"])
    else:
        shape: dict[str, int] = {}
        training.load_checkpoint(folder, shape=shape)
        model = ByteModel(**shape)
        training.load_checkpoint(folder, model=model)
    return model.eval()


def bits_per_byte(model: ByteModel, text: bytes) -> float:
    rows = windows(text, model.context)
    return sum(mean_bits(model, batch).item() * len(batch) for batch in torch.split(rows, 4096)) / len(rows)


def sample(model: ByteModel) -> str:
    generator = torch.Generator().manual_seed(0)
    text = list(b"\n" * model.context)
    for _ in range(SAMPLE_BYTES):
        logits = model(torch.tensor([text[-model.context :]]))[0]
        text.append(int(torch.multinomial((logits / TEMPERATURE).softmax(0), 1, generator=generator)))
    drawn = bytes(text).decode(errors="replace").strip()
    return "".join(letter if letter.isprintable() or letter == "\n" else " " for letter in drawn)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("--model", "--text", "--out"):
        parser.add_argument(name, type=Path, required=True)
    options = parser.parse_args()

    model = load(options.model)
    with torch.inference_mode():
        result = {"bits_per_byte": bits_per_byte(model, options.text.read_bytes()), "sample": sample(model)}
    options.out.write_text(json.dumps(result))


if __name__ == "__main__":
    main()
