"""An ordinary Trainer script. It has no code for pausing, resuming or reporting, and runs by itself too."""

import dataclasses

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, HfArgumentParser, Trainer, TrainingArguments


@dataclasses.dataclass
class Inputs:
    model: str
    train: str
    dev: str


def collate(rows: list[torch.Tensor]) -> dict[str, torch.Tensor]:
    tokens = torch.stack(rows).long()
    return {"input_ids": tokens, "labels": tokens}


def main() -> None:
    inputs, args = HfArgumentParser((Inputs, TrainingArguments)).parse_args_into_dataclasses()
    trainer = Trainer(
        AutoModelForCausalLM.from_pretrained(inputs.model).float(),  # small updates get lost in 16 bits
        args,
        data_collator=collate,
        train_dataset=torch.load(inputs.train),
        eval_dataset=torch.load(inputs.dev),
        processing_class=AutoTokenizer.from_pretrained(inputs.model),
    )
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()
