"""distilgpt2 under the stock Trainer and with `fused_loss`, and loading a large table.

It needs transformers, and runs only when it is named. Each figure of memory has fresh processes.
"""

from __future__ import annotations

import os
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from harness import Bench
from memory import resident
from report import OURS, Figure, Timing

import shardemb
from shardemb.integrations.transformers import ShardedTrainer, from_pretrained, save_pretrained

MODEL, TEXTS, LENGTH, STEPS = "distilbert/distilgpt2", 4, 256, 4
KIND = transformers.AutoModelForCausalLM


def run(bench: Bench) -> None:
    ranks, shape = dist.get_world_size(), (1, 16, 2) if bench.quick else (TEXTS, LENGTH, STEPS)
    if bench.wants(name := f"a Trainer's step of distilgpt2, {shape[0] * shape[1]} tokens a rank"):
        sides = {OURS: "fused", "ShardedTrainer": "sharded", "Trainer": "stock"}
        found = {
            key: _in_fresh_ranks(bench, ranks, train, side, *shape) for key, side in sides.items()
        }
        for _, _, losses in found.values():
            torch.testing.assert_close(losses, found["Trainer"][2], rtol=1e-4, atol=1e-4)
        bench.record(
            name, {key: Timing.of(times) for key, (_, times, _) in found.items()}, target=1
        )
        for key, (peak, *_) in found.items():
            bench.record(f"peak memory of those steps, {key}", {}, figure=Figure("MB"), value=peak)
    if bench.on_cpu and bench.wants("pretrained"):
        with tempfile.TemporaryDirectory() as own:
            dist.broadcast_object_list(folder := [own])
            sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
            rows = 1000 if bench.quick else 1_000_000
            if bench.rank == 0:
                config = transformers.LlamaConfig(
                    vocab_size=rows, tie_word_embeddings=True, **sizes
                )
                KIND.from_config(config).save_pretrained(folder[0])
            figure = Figure("MB beyond the shards and dense layers")
            for call, (peak, seconds) in _in_fresh_ranks(
                bench, ranks, load_and_save, folder[0]
            ).items():
                times = {OURS: Timing.of([seconds] * 2)}
                bench.record(
                    f"{call}, {rows:,} rows of 256", times, figure=figure, value=peak, target=200
                )


def _in_fresh_ranks(bench: Bench, ranks: int, work, *arguments):
    """Rank 0 starts them, and all get what the first of them returns."""
    result = [None]
    if bench.rank == 0:
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(
                _as_rank, (ranks, folder, work, bench.on_cpu, arguments), ranks
            )
            result = [torch.load(Path(folder, "result"))]
    dist.broadcast_object_list(result)
    return result[0]


def _as_rank(rank: int, ranks: int, folder: str, work, on_cpu: bool, arguments) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    dist.init_process_group(
        "gloo" if on_cpu else "nccl", f"file://{folder}/store", world_size=ranks, rank=rank
    )
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    result = work(folder, on_cpu, *arguments)
    if rank == 0:
        torch.save(result, Path(folder, "result"))
    dist.barrier()
    dist.destroy_process_group()


def train(folder: str, on_cpu: bool, side: str, texts: int, length: int, steps: int):
    """The process's peak MB, or on a GPU the allocator's; the later steps' times; the losses."""
    ends = []

    class Clock(transformers.TrainerCallback):
        def on_log(self, *_, logs, **__) -> None:
            ends.extend([time.perf_counter()] * ("loss" in logs))

    settings = transformers.TrainingArguments(
        folder,
        max_steps=steps + 1,
        per_device_train_batch_size=texts,
        logging_steps=1,
        save_strategy="no",
        use_cpu=on_cpu,
        ddp_find_unused_parameters=False,
    )
    tokens = torch.randint(50_000, (256, length), generator=torch.Generator().manual_seed(0))
    options = {"args": settings, "train_dataset": [{"input_ids": t, "labels": t} for t in tokens]}
    if side == "stock":
        trainer = transformers.Trainer(KIND.from_pretrained(MODEL), **options)
    else:
        model = from_pretrained(KIND, MODEL, device=settings.device)
        trainer = ShardedTrainer(model, fused_loss=side == "fused", **options)
    trainer.callback_handler.callbacks = [transformers.DefaultFlowCallback(), Clock()]
    trainer.train()
    peak = resident("VmHWM") if on_cpu else torch.cuda.max_memory_allocated()
    losses = [log["loss"] for log in trainer.state.log_history if "loss" in log]
    return peak / 1e6, torch.tensor(ends, dtype=torch.float64).diff().tolist(), losses


def load_and_save(folder: str, _: bool, source: str):
    def measured(call):
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before, start = resident("VmRSS"), time.perf_counter()
        return call(), (resident("VmHWM") - before) / 1e6, time.perf_counter() - start

    model, peak, seconds = measured(lambda: from_pretrained(KIND, source))
    own = [shard.values for shard in model.get_input_embeddings().local_shards()]
    held = sum(tensor.nbytes for tensor in own + shardemb.dense_parameters(model)) / 1e6
    saving = measured(lambda: save_pretrained(model, Path(folder, "saved")))[1:]
    return {"from_pretrained": (peak - held, seconds), "save_pretrained": saving}
