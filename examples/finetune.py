"""Fine-tune a pretrained language model, with its tied vocabulary sharded and no logits.

torchrun --standalone --nproc-per-node 2 examples/finetune.py TEXT_FILE --compare
"""

import argparse
import sys
from pathlib import Path

import torch
from launch import LAYOUTS, positive
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    Trainer,
    TrainingArguments,
    default_data_collator,
)

from shardemb.integrations.transformers import ShardedTrainer, from_pretrained

LENGTH = 32


def main(args: argparse.Namespace) -> None:
    try:
        text = args.text.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        sys.exit(f"error: can't read {args.text} as text in UTF-8: {error}")
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    if len(tokens) < LENGTH:
        sys.exit(f"error: {args.text} has fewer than {LENGTH} tokens")
    texts = [{"input_ids": ids, "labels": ids} for ids in tokens.unfold(0, LENGTH, LENGTH)]
    settings = TrainingArguments(
        args.output,
        max_steps=args.steps,
        per_device_train_batch_size=2,
        logging_steps=1,
        save_strategy="no",
        use_cpu=not torch.cuda.is_available(),
    )

    def train(
        kind: type[Trainer], model: object, **options: object
    ) -> tuple[Trainer, torch.Tensor]:
        trainer = kind(
            model, settings, default_data_collator, texts, processing_class=tokenizer, **options
        )
        trainer.train()
        losses = [log["loss"] for log in trainer.state.log_history if "loss" in log]
        return trainer, torch.tensor(losses)

    # The settings have joined the ranks, so each now reads only its own part of the tables.
    model = from_pretrained(AutoModelForCausalLM, args.model, args.sharding, device=settings.device)
    trainer, losses = train(ShardedTrainer, model, fused_loss=True)
    trainer.save_model()
    if args.compare:
        plain = AutoModelForCausalLM.from_pretrained(args.model)
        difference = (losses - train(Trainer, plain)[1]).abs().max()
        trainer.accelerator.print(f"Largest loss difference: {difference:.1e}")
    trainer.accelerator.end_training()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("text", type=Path, help="what to train on")
    add("--model", default="distilbert/distilgpt2", help="a name on the Hub, or a folder")
    add("--output", default="tuned", help="the folder for the result (default: %(default)s)")
    add("--steps", type=positive, default=10, help="default: %(default)s")
    add("--sharding", choices=LAYOUTS, default="row", help="default: %(default)s")
    add("--compare", action="store_true", help="train again with the plain Trainer")
    main(parser.parse_args())
