"""Scores rows of tokens with a causal language model, and lets it continue the start of the first row."""

import argparse
import json
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

BATCH_SIZE = 8
TEMPERATURE = 0.7


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("--model", "--tokens", "--out"):
        parser.add_argument(name, type=Path, required=True)
    options = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(options.model).float().to(device)
    rows = torch.load(options.tokens).long().to(device)
    width = rows.shape[1]
    prompt = rows[:1, : max(1, width // 4)]

    torch.manual_seed(0)
    with torch.inference_mode():
        total = sum(model(batch, labels=batch).loss.item() * len(batch) for batch in rows.split(BATCH_SIZE))
        (drawn,) = model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=width - prompt.shape[1],
            do_sample=True,
            temperature=TEMPERATURE,
            use_cache=True,
        )
    text = AutoTokenizer.from_pretrained(options.model).decode(drawn, skip_special_tokens=True).strip()
    sample = "".join(letter if letter.isprintable() or letter == "\n" else " " for letter in text)
    options.out.write_text(json.dumps({"loss": total / len(rows), "sample": sample}))


if __name__ == "__main__":
    main()
