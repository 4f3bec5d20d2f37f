"""The three trainers on GPUs, against the unsharded model in a plain loop on the CPU.

Each stops half way, and resumes in another layout. An epoch is one step on all the samples, so
their order doesn't matter. A package that is missing skips only its own tests.
"""

import contextlib
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader
from workers import GPUS, on_ranks

import shardemb
from shardemb.runtime import ops
from shardemb.runtime.group import Group

EPOCHS, ACCUMULATED, SAMPLES, USERS, MAX_NORM = 4, 2, 12, 5, 0.004
# So small that a scaler's first scale doesn't overflow float16, and no step is skipped.
LOSS_FACTOR = 1 / 256
ADAGRAD, SGD = {"lr": 2.0, "eps": 0.01}, {"lr": 20.0, "momentum": 0.5}
DATA = [
    {"users": n % USERS, "items": torch.tensor([n % 7, n * n % 7]), "labels": n % 3 / 2}
    for n in range(SAMPLES)
]

in_both_precisions = pytest.mark.parametrize("half", [False, True], ids=["float32", "float16"])


class Clicks(nn.Module):
    """With a `sharding` the users are keyed. The trainer converts the items."""

    def __init__(self, sharding=None, device=None):
        super().__init__()
        torch.manual_seed(0)
        self.items, self.top = nn.EmbeddingBag(7, 4), nn.Linear(8, 1)
        if sharding:
            table = shardemb.KeyedTable("user", 4, init_std=0)
            self.users = shardemb.EmbeddingCollection([table], sharding, device=device)
        else:
            self.users = nn.Embedding.from_pretrained(torch.zeros(USERS, 4), freeze=False)

    def forward(self, users, items, labels):
        is_plain = isinstance(self.users, nn.Embedding)
        rows = self.users(users) if is_plain else self.users({"user": users << 40}).values
        scores = self.top(torch.cat([rows, self.items(items)], 1))[:, 0]
        self.computed = scores.device, scores.dtype
        return {"loss": (scores.float() - labels.float()).square().mean() * LOSS_FACTOR}

    def optimizers(self, package):
        rest = [*self.items.parameters(), *self.top.parameters()]
        return package.Adagrad(self.users.parameters(), **ADAGRAD), torch.optim.SGD(rest, **SGD)

    def optimizer(self):
        return shardemb.optim.Combined(*self.optimizers(shardemb.optim))


def unsharded_state():
    model, batch = Clicks(), torch.utils.data.default_collate(DATA)
    optimizers, norms = model.optimizers(torch.optim), []
    for _ in range(EPOCHS):
        model.zero_grad()
        model(**batch)["loss"].backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM))
        for optimizer in optimizers:
            optimizer.step()
    assert max(norms) > MAX_NORM
    return model.state_dict()


def assert_trained(on, model, half):
    assert model.computed == (on.device, torch.float16 if half else torch.float32)
    assert isinstance(model.items, shardemb.EmbeddingBag)
    state, tolerance = shardemb.full_state_dict(model), 2e-3 if half else 2e-5
    assert state["users.user.keys"].tolist() == [user << 40 for user in range(USERS)]
    assert state["users.user.steps"] == EPOCHS
    state["users.weight"], initial = state["users.user.weight"], Clicks().state_dict()
    for key, expected in unsharded_state().items():
        torch.testing.assert_close(state[key], expected, rtol=0, atol=tolerance)
        assert (expected - initial[key]).abs().max() > 10 * tolerance


def batch_size(on):
    return SAMPLES // ACCUMULATED // on.size


@contextlib.contextmanager
def launched(on, local_rank):
    """Several ranks are as if each had a node of its own, since they may share one GPU."""
    names = {"RANK": on.rank, "GROUP_RANK": on.rank, "NODE_RANK": on.rank, "WORLD_SIZE": on.size}
    names |= {"LOCAL_RANK": local_rank, "LOCAL_WORLD_SIZE": 1, "OMP_NUM_THREADS": 1}
    with mock.patch.dict(os.environ, {k: str(v) for k, v in names.items() if on.size > 1}):
        yield


@contextlib.contextmanager
def launched_for_accelerate(on):
    """It takes the local rank for the GPU's number, and keeps global state."""
    from accelerate.state import AcceleratorState, GradientState

    def reset():
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()

    reset()
    try:
        with launched(on, on.device.index):
            yield dist.get_backend() if on.size > 1 else None
    finally:
        reset()


@pytest.fixture
def group_of_one(size, backend):
    """Lightning would make one for a single rank, and leave it to the tests that follow."""
    if size == 1:
        kind = "nccl" if backend == "cuda" else "gloo"
        dist.init_process_group(kind, store=dist.HashStore(), rank=0, world_size=1)
    yield
    if size == 1:
        dist.destroy_process_group()


@in_both_precisions
@pytest.mark.usefixtures("group_of_one")
@on_ranks(1, 2, kernels=GPUS)
def test_lightning(on, half, tmp_path):
    lightning = pytest.importorskip("lightning", "2.6")
    from lightning.pytorch.plugins.environments import LightningEnvironment

    from shardemb.integrations.lightning import ShardedStrategy

    class Module(lightning.LightningModule):
        def __init__(self, sharding):
            super().__init__()
            self.clicks = Clicks(sharding)
            self.optimizer = self.clicks.optimizer()

        def configure_optimizers(self):
            return self.optimizer

        def training_step(self, batch):
            return self.clicks(**batch)["loss"]

    def fit(module, sharding, epochs, resume=None):
        with launched(on, 0):
            trainer = lightning.Trainer(
                accelerator="cuda",
                devices=[on.device.index],
                num_nodes=on.size,
                strategy=ShardedStrategy(sharding=sharding),
                plugins=[LightningEnvironment()],
                precision="16-mixed" if half else "32-true",
                max_epochs=epochs,
                accumulate_grad_batches=ACCUMULATED,
                gradient_clip_val=MAX_NORM,
                default_root_dir=tmp_path,
                barebones=True,
            )
            trainer.fit(module, DataLoader(DATA, batch_size(on)), ckpt_path=resume)
        # Lightning has moved it to the CPU, with the gradients of its last step.
        assert all(parameter.is_cpu for parameter in module.parameters())
        assert module.clicks.users.num_keys("user") == USERS
        return trainer

    first, second = Module("row"), Module("column")
    fit(first, "row", EPOCHS // 2).save_checkpoint(tmp_path / "half.ckpt")
    fit(second, "column", EPOCHS, tmp_path / "half.ckpt")
    assert_trained(on, second.clicks, half)
    fit(first, "row", EPOCHS // 2)
    assert_trained(on, first.clicks, half)


@in_both_precisions
@on_ranks(1, 2, kernels=GPUS)
def test_accelerate(on, half, tmp_path):
    accelerate = pytest.importorskip("accelerate", "1.16")
    from shardemb.integrations.accelerate import ShardedAccelerator

    for sharding in ("row", "column"):
        with launched_for_accelerate(on) as backend:
            accelerator = ShardedAccelerator(
                sharding=sharding,
                mixed_precision="fp16" if half else "no",
                gradient_accumulation_steps=ACCUMULATED,
                kwargs_handlers=[accelerate.InitProcessGroupKwargs(backend)] * (on.size > 1),
            )
            model = Clicks(sharding, accelerator.device)
            wrapped, optimizer, loader = accelerator.prepare(
                model, model.optimizer(), DataLoader(DATA, batch_size(on))
            )
            if sharding == "column":
                accelerator.load_state(str(tmp_path))
            for _ in range(EPOCHS // 2):
                for batch in loader:
                    with accelerator.accumulate(wrapped):
                        accelerator.backward(wrapped(**batch)["loss"])
                        if accelerator.sync_gradients:
                            accelerator.clip_grad_norm_(wrapped.parameters(), MAX_NORM)
                        optimizer.step()
                        optimizer.zero_grad()
            if sharding == "row":
                accelerator.save_state(str(tmp_path))
    assert_trained(on, model, half)


@in_both_precisions
@on_ranks(1, 2, kernels=GPUS)
def test_the_trainer_of_transformers(on, half, tmp_path):
    pytest.importorskip("accelerate", "1.16")
    transformers = pytest.importorskip("transformers", "5.27")
    from shardemb.integrations.transformers import ShardedTrainer

    for sharding, resume in (("row", None), ("column", f"{tmp_path}/row/checkpoint-2")):
        with launched_for_accelerate(on) as backend:
            args = transformers.TrainingArguments(
                f"{tmp_path}/{sharding}",
                per_device_train_batch_size=batch_size(on),
                gradient_accumulation_steps=ACCUMULATED,
                max_steps=EPOCHS if resume else EPOCHS // 2,
                save_steps=EPOCHS // 2,
                max_grad_norm=MAX_NORM,
                lr_scheduler_type="constant",
                fp16=half,
                ddp_backend=backend,
                disable_tqdm=True,
                report_to="none",
            )
            args._n_gpu = 1  # or a single rank would use DataParallel, on a machine with more GPUs
            model = Clicks(sharding, args.device)
            given = {"train_dataset": DATA, "optimizers": (model.optimizer(), None)}
            ShardedTrainer(model=model, args=args, sharding=sharding, **given).train(resume)
    assert_trained(on, model, half)


FINDERS = {
    "accelerate.utils.memory": "should_reduce_batch_size",
    "lightning.pytorch.utilities.memory": "is_oom_error",
}


@pytest.mark.parametrize("module", FINDERS)
@on_ranks(1, 2, kernels=GPUS)
def test_batch_size_finders_know_a_full_gpu_on_every_rank(on, module):
    is_full = getattr(pytest.importorskip(module), FINDERS[module])
    key = torch.zeros(1, dtype=torch.int64, device=on.device)
    # The op would copy this strided input, which takes a petabyte.
    keys = key.expand(2**47) if on.rank == 0 else key.clone()
    with pytest.raises(RuntimeError) as raised:
        Group().together(lambda: ops.place_keys(keys, key))
    assert is_full(raised.value)
