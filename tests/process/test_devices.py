"""Groups that move GPU tensors alone, as a bare `init_process_group()` makes on a GPU machine."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from workers import GPUS, needs_nccl, on_ranks

import shardemb
from shardemb.runtime import group


def small_model():
    return nn.Sequential(nn.Embedding(8, 4), nn.Linear(4, 1))


@on_ranks(2, kernels=GPUS)
def test_cpu_tensors_are_refused_and_a_model_can_still_be_moved(on):
    needs_nccl(on)
    reference = small_model()
    model, ids = small_model(), torch.tensor([0, 7])
    model.load_state_dict(reference.state_dict())
    shardemb.parallelize(model, "row")
    for call in (
        lambda: model(ids),
        model[0].full_weight,
        lambda: shardemb.data_parallel(model),
        lambda: shardemb.all_gather(ids if on.rank else ids.to(on.device)),
        lambda: shardemb.all_to_all([[ids], []]),
        lambda: shardemb.reduce_scatter(ids, [1, 1]),
    ):
        with pytest.raises(RuntimeError, match="cpu:gloo,cuda:nccl"):
            call()
    wrapped = shardemb.data_parallel(model.to(on.device))
    torch.testing.assert_close(wrapped(ids.to(on.device)).cpu(), reference(ids))


@on_ranks(2, kernels=GPUS)
def test_messages_go_through_the_tables_gpu_without_set_device(on, tmp_path):
    needs_nccl(on)

    def afresh():
        """As in a process that has not yet had a tensor on any GPU."""
        group._gpus.pop(dist.group.WORLD, None)

    with torch.cuda.device(0):
        for build in (
            lambda sharding: shardemb.Embedding(8, 4, sharding=sharding, device=on.device),
            lambda sharding: shardemb.parallelize(small_model().to(on.device), sharding),
            lambda sharding: shardemb.parallelize(small_model(), sharding, device=on.device),
        ):
            afresh()
            with pytest.raises(ValueError, match="rank 1: "):
                build("diagonal" if on.rank else "row")
            afresh()
            torch.manual_seed(0)  # `save` refuses dense layers that differ between ranks
            model = build("row")
        assert list(shardemb.lockstep([1] * on.rank, 0)) == [on.rank]
        shardemb.save(tmp_path / "checkpoint", model)
        shardemb.load(tmp_path / "checkpoint", model)
        mine = torch.ones(2, device=on.device)
        received = shardemb.all_to_all([[], []] if on.rank else [[], [mine]])
        assert [part.device for part in received[0]] == [on.device] * on.rank
        afresh()
        assert len(shardemb.all_gather(mine)) == 4
