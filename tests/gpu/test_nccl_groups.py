"""What NCCL refuses and gloo allows: CPU tensors, and another rank's GPU."""

import copy

import pytest
import torch
import torch.distributed as dist
from gpu_training import Run
from support import assert_close
from torch import nn
from workers import GPUS, needs_nccl, on_ranks

import shardemb


def with_another_gpu_current(on):
    """As in a program that names `cuda:{rank}`, and never calls `set_device`."""
    needs_nccl(on)
    return torch.cuda.device(0)


@on_ranks(2, kernels=GPUS)
def test_a_table_on_the_cpu_names_the_remedy_and_can_be_moved(on):
    needs_nccl(on)
    reference, ids = nn.Embedding(6, 4), torch.tensor([5, 0])
    module = shardemb.parallelize(nn.Sequential(copy.deepcopy(reference)), "row")
    for call in (lambda: module(ids), module[0].full_weight, lambda: shardemb.all_gather(ids)):
        with pytest.raises(RuntimeError, match="gloo"):
            call()
    assert_close(shardemb.full_state_dict(module)["0.weight"], reference.weight)
    assert_close(module.to(on.device)(ids.to(on.device)), reference(ids))


@on_ranks(2, kernels=GPUS)
def test_a_group_with_both_backends_serves_tables_on_both_devices(on):
    needs_nccl(on)
    group, ids = dist.new_group(backend="cpu:gloo,cuda:nccl"), torch.tensor([5, on.rank])
    references = nn.ModuleList([nn.Embedding(6, 4), nn.Embedding(6, 4).to(on.device)])
    modules = shardemb.parallelize(copy.deepcopy(references), "column", group=group)
    sum(module(ids.to(module.weight.device)).sum().cpu() for module in modules).backward()
    for reference in references:
        rows = reference(torch.tensor([5, 0, 5, 1], device=reference.weight.device))
        (rows.sum() / 2).backward()
    norm = shardemb.clip_grad_norm_(modules.parameters(), 1.0)
    assert_close(norm, torch.cat([r.weight.grad.cpu() for r in references]).norm())
    modules.zero_grad()
    shardemb.reshard(modules, "row")
    for module, reference in zip(modules, references, strict=True):
        assert module.weight.device == reference.weight.device
        assert_close(module.full_weight(), reference.weight)


@pytest.mark.parametrize("static", [False, True], ids=["ragged", "static"])
@on_ranks(2, kernels=GPUS)
def test_a_collection_needs_no_current_device(on, static, tmp_path):
    with with_another_gpu_current(on):
        run = Run(on, static=static)
        run.step(run.module.prefetch(run.host_batch(run.ids))), run.follow()
        run.optimizer.zero_grad()
        shardemb.save(tmp_path, run.module, [run.optimizer])
        shardemb.reshard(run.module, "row", [run.optimizer])
        shardemb.load(tmp_path, run.module, [run.optimizer])
        shardemb.load_full_state_dict(run.module, shardemb.full_state_dict(run.module))
        run.step(), run.follow()
        run.module.statistics()
        run.batch.ids[0] += 99 * on.rank
        with pytest.raises(IndexError, match="rank 1"):
            run.module(run.batch), run.module.check()
        run.assert_equals_unsharded()


@on_ranks(2, kernels=GPUS)
def test_a_converted_model_needs_no_current_device(on):
    with with_another_gpu_current(on):
        reference = nn.Sequential(nn.Embedding(6, 4), nn.Linear(4, 1)).to(on.device)
        model = shardemb.parallelize(copy.deepcopy(reference), "column")
        ids = torch.tensor([5, 0], device=on.device)
        scaler = shardemb.GradScaler(on.device)
        optimizer = torch.optim.SGD([*model.parameters(), *reference.parameters()], lr=0.1)
        for each in (shardemb.data_parallel(model), reference):
            scaler.scale(each(ids).square().sum()).backward()
        scaler.step(optimizer)
        assert_close(model(ids), reference(ids))
        frozen = shardemb.data_parallel(model.requires_grad_(False))
        assert_close(frozen(ids), reference(ids))


@on_ranks(2, kernels=GPUS)
def test_uneven_collectives_need_no_current_device(on):
    mine = torch.full((on.rank + 1,), on.rank, device=on.device)
    with with_another_gpu_current(on):
        assert shardemb.all_gather(mine).tolist() == [0, 1, 1]
        assert shardemb.all_to_all([[mine]] * 2)[1][0].tolist() == [1, 1]
        silent = shardemb.all_to_all([[] if on.rank else [mine]] * 2, device=on.device)
        assert silent[0][0].device == on.device
        with pytest.raises(TypeError, match="rank 1"):
            shardemb.all_to_all([[mine, mine.float() if on.rank else mine]] * 2)
        with pytest.raises(TypeError, match="rank 1 has torch.float32"):
            shardemb.all_to_all([[mine.float() if on.rank else mine]] * 2)


@on_ranks(2, kernels=GPUS)
def test_calls_without_a_tensor_use_the_current_device(on):
    mine = torch.ones(1, device=on.device)
    assert shardemb.all_to_all([[] if on.rank else [mine]] * 2)[0][0].device == on.device
    assert list(shardemb.lockstep(range(on.rank), None)) == [0 if on.rank else None]


@on_ranks(2, kernels=GPUS)
def test_nested_optimizer_state_is_loaded_onto_each_ranks_own_gpu(on, tmp_path):
    model = nn.Linear(2, 1).to(on.device)
    saving, loading = (torch.optim.SGD(model.parameters(), lr=0.1) for _ in "ab")
    saving.state[model.bias]["history"] = [torch.ones(3, device=on.device)]
    shardemb.save(tmp_path, model, [saving])
    shardemb.load(tmp_path, model, [loading])
    (loaded,) = loading.state[model.bias]["history"]
    assert (loaded.device, loaded.tolist()) == (on.device, [1, 1, 1])
