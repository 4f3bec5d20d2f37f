"""`ShardedAccelerator` against `Accelerator`."""

import contextlib
import functools
import os
from unittest import mock

import pytest
import safetensors.torch
import torch
import trainers
from accelerate import Accelerator, DistributedDataParallelKwargs
from accelerate.utils import DDPCommunicationHookType, ProjectConfiguration
from torch import nn
from torch.optim.swa_utils import AveragedModel
from trainers import Clicks, assert_same, launched, optimizer_for, state_of, with_each_optimizer
from workers import on_ranks

import shardemb
from shardemb.integrations.accelerate import ShardedAccelerator


class Run:
    """Without a `sharding` it is the unsharded run. A batch has 6 samples over all ranks."""

    def __init__(self, on, kind, sharding=None, fuse=False, scales=False, **options):
        options |= {"cpu": True, "gradient_accumulation_steps": 2}
        options |= {"step_scheduler_with_optimizer": False}  # or it would step once for each rank
        options |= {"sharding": sharding, "fuse": fuse} if sharding else {}
        with launched(on):
            self.accelerator = (ShardedAccelerator if sharding else Accelerator)(**options)
        if scales:  # accelerate has no float16 on the CPU
            self.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127)
            self.accelerator.native_amp, self.accelerator.state._mixed_precision = True, "fp16"
            self.accelerator.autocast_handler = mock.Mock(to_kwargs=lambda: {"enabled": False})
        self.model = model = Clicks()
        if kind == "table alone":
            trainers.freeze_all_but_tables(model)
        if sharding and kind in ("ours", "table alone"):
            shardemb.parallelize(model, sharding, fuse=fuse)
        optimizer = optimizer_for(kind, model, bool(sharding))
        loader = torch.utils.data.DataLoader(trainers.samples(), 6 // on.size)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        self.optimizer, self.wrapped, self.loader, self.scheduler = self.accelerator.prepare(
            optimizer, model, loader, scheduler
        )
        assert len(shardemb.table_parameters(model)) == (2 if sharding else 0)

    def epoch(self):
        accelerator, log = self.accelerator, []
        for batch in self.loader:
            with accelerator.accumulate(self.wrapped):
                loss = self.wrapped(*batch)
                accelerator.backward(loss)
                if accelerator.sync_gradients:
                    log.append(accelerator.clip_grad_norm_(self.wrapped.parameters(), 0.1))
                self.optimizer.step()
                self.scheduler.step()
                self.optimizer.zero_grad()
            log.append(accelerator.gather(loss.detach()).mean())
        with torch.no_grad():
            log += [accelerator.gather(self.wrapped(*batch)).mean() for batch in self.loader]
        return torch.stack(log), state_of(self.model)


@with_each_optimizer
@pytest.mark.parametrize("precision", ["no", "bf16"])
@on_ranks(2, kernels=["cpu"])
def test_training_equals_the_unsharded_run(on, kind, sharding, fuse, precision):
    expected = Run(on, kind, mixed_precision=precision).epoch()
    run = Run(on, kind, sharding, fuse, mixed_precision=precision)
    assert_same(run.epoch(), expected, 2e-5 if precision == "no" else 2e-3)
    assert run.model.computed_in == (torch.float32 if precision == "no" else torch.bfloat16)


@pytest.mark.parametrize("kind", ["adamw", "ours"])
@on_ranks(2, kernels=["cpu"])
def test_the_scaler_skips_and_unscales_as_in_the_unsharded_run(on, kind):
    results = []
    for sharding in (None, "row"):
        run = Run(on, kind, sharding, scales=True)
        run.model.register_forward_hook(lambda *given: given[2] * 16)  # so that the first overflow
        results.append(([run.epoch() for _ in range(3)][-1], run.accelerator.scaler.get_scale()))
    assert_same(*results)
    assert results[0][1] < 2.0**127


@on_ranks(2, kernels=["cpu"])
def test_the_options_of_ddp_and_compiling_are_kept(on):
    def options():
        hook = DDPCommunicationHookType.FP16
        handler = DistributedDataParallelKwargs(find_unused_parameters=True, comm_hook=hook)
        return {"kwargs_handlers": [handler], "dynamo_backend": "aot_eager"}

    expected, run = Run(on, "adamw", **options()).epoch(), Run(on, "adamw", "row", **options())
    assert run.wrapped.find_unused_parameters and hasattr(run.wrapped.module, "_orig_mod")
    assert_same(run.epoch(), expected, 1e-3)


@on_ranks(2, kernels=["cpu"])
def begin(on, kind, sharding, folder):
    run = Run(on, kind, sharding)
    run.epoch()
    with trainers.without_gathering() if sharding else contextlib.nullcontext():
        run.accelerator.save_state(folder)
    expected = run.epoch()
    if on.rank == 0:
        torch.save(expected, folder / "expected")


@on_ranks(2, kernels=["cpu"])
def resume(on, kind, folder):
    run = Run(on, kind, "column", fuse=True)
    run.accelerator.load_state(folder)
    assert_same(run.epoch(), torch.load(folder / "expected"))


@pytest.mark.parametrize("kind", ["adamw", "ours"])
@pytest.mark.parametrize("sharding", ["row", None])
def test_a_checkpoint_resumes_in_another_layout_on_other_ranks(kind, sharding, tmp_path):
    trainers.on(2, begin, kind=kind, sharding=sharding, folder=tmp_path)
    for size in (2, 1):
        trainers.on(size, resume, kind=kind, folder=tmp_path)


@on_ranks(2, kernels=["cpu"])
def test_keyed_tables_resume_and_reshard(on, tmp_path):
    def epoch(accelerator, model, optimizer):
        for batch in torch.utils.data.DataLoader(trainers.samples(12 + on.rank), 5):
            accelerator.backward(model(*batch))
            optimizer.step()
            optimizer.zero_grad()
        return state_of(model)

    runs = []
    for sharding in ("row", "column"):
        with launched(on):
            accelerator, model = ShardedAccelerator(cpu=True), trainers.KeyedClicks(sharding)
        runs.append((accelerator, *accelerator.prepare(model, model.optimizer())))
    accelerator, model, optimizer = runs[0]
    epoch(*runs[0])
    accelerator.save_state(tmp_path)
    shardemb.reshard(model, "table", optimizer)
    runs[1][0].load_state(tmp_path)
    assert_same(epoch(*runs[1]), epoch(*runs[0]))


@on_ranks(2, kernels=["cpu"])
def test_several_models_with_numbered_checkpoints_and_a_saved_model(on, tmp_path):
    project = ProjectConfiguration(tmp_path, automatic_checkpoint_naming=True, total_limit=1)
    run = Run(on, "adamw", "row", project_config=project)
    other = run.accelerator.prepare(nn.Embedding(5, 2))
    for _ in range(2):
        run.epoch()
        run.accelerator.save_state()
    expected = state_of(run.model), state_of(other)
    run.epoch()
    nn.init.zeros_(other.weight)
    run.accelerator.load_state()
    assert_same((state_of(run.model), state_of(other)), expected, 0)
    assert os.listdir(tmp_path / "checkpoints") == ["checkpoint_1"]
    run.accelerator.save_model(run.wrapped, tmp_path / "model")
    run.accelerator.wait_for_everyone()
    assert_same(safetensors.torch.load_file(tmp_path / "model/model.safetensors"), expected[0], 0)


@on_ranks(2, kernels=["cpu"])
def test_what_an_earlier_call_has_sharded_or_ignored_stays(on):
    model = shardemb.parallelize(Clicks(), "column", ignore=["items"])
    model.more = nn.Embedding(8, 2)
    with launched(on):
        accelerator = ShardedAccelerator(sharding="row", cpu=True)
        accelerator.prepare_model(model, evaluation_mode=True)
        assert isinstance(accelerator.prepare(model), nn.parallel.DistributedDataParallel)
    assert type(model.items) is nn.EmbeddingBag
    shards = [table.local_shards()[0].values for table in (model.users, model.more)]
    assert [shard.shape for shard in shards] == [(13, 3), (4, 2)]


@on_ranks(2, kernels=["cpu"])
def test_a_list_from_before_prepare_is_clipped_whole(on):
    results = []
    for kind in (Accelerator, functools.partial(ShardedAccelerator, sharding="row")):
        with launched(on):
            accelerator, model = kind(cpu=True), Clicks()
        parameters = list(model.parameters())
        model = accelerator.prepare(model)
        accelerator.backward(model(*trainers.samples()[on.rank :: 2]))
        accelerator.clip_grad_value_(parameters, 0.01)
        results.append(accelerator.clip_grad_norm_(parameters, 1.0))
    assert_same(*results, 1e-6)


@on_ranks(2, kernels=["cpu"])
def test_an_average_is_saved_if_it_is_prepared_and_refused_if_it_is_registered(on, tmp_path):
    run = Run(on, "adamw", "row")
    average = run.accelerator.prepare_model(AveragedModel(run.model), evaluation_mode=True)
    run.accelerator.save_state(tmp_path)
    expected = state_of(average)
    run.epoch()
    average.update_parameters(run.model)
    run.accelerator.load_state(tmp_path)
    assert_same(state_of(average), expected, 0)
    run.accelerator.register_for_checkpointing(average)
    with pytest.raises(ValueError, match="only rank 0's part would be saved"):
        run.accelerator.save_state(tmp_path)


@on_ranks(2, kernels=["cpu"])
def test_refusals(on):
    with launched(on):
        for wrap in (lambda model: model, shardemb.data_parallel):
            with pytest.raises(RuntimeError, match="a trainer from shardemb.integrations"):
                Accelerator(cpu=True).prepare(wrap(shardemb.parallelize(Clicks(), "row")))
        with pytest.raises(ValueError, match="don't work with DeepSpeed"):
            ShardedAccelerator(deepspeed_plugin=object())
    with launched(on), pytest.raises(ValueError, match="cpu=True"):
        ShardedAccelerator()
