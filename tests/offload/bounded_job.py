"""Takes a table on a disk through its whole life, with a quarter of its size to allocate."""

import re
import resource
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import shardemb

ROWS, DIM = 1 << 19, 256


def cap_memory(size):
    """The limit counts what the process allocates, and not the files that it maps."""
    used = 1024 * int(re.findall(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    resource.setrlimit(resource.RLIMIT_DATA, (used + size, resource.RLIM_INFINITY))


def live(folder, is_keyed, rows):
    kind = shardemb.KeyedTable if is_keyed else shardemb.Table
    table = kind("a", *[rows] * (not is_keyed), DIM, pooling=None, offload=folder)
    model = shardemb.EmbeddingCollection([table], "row", seed=0)
    optimizer = shardemb.optim.SparseAdam(model.parameters())
    everything = torch.arange(rows).view(-1, dist.get_world_size())[:, dist.get_rank()]
    for ids in everything.split(8192)[: None if is_keyed else 1]:
        model({"a": ids})["a"].sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    sample = {"a": everything[::97].contiguous()}
    before = model(sample)["a"].detach()
    shardemb.save(folder / "checkpoint", model, optimizer)
    future = shardemb.async_save(folder / "checkpoint", model, optimizer)
    model.reset_parameters()
    future.result()
    shardemb.load(folder / "checkpoint", model, optimizer)
    shardemb.reshard(model, "column")
    shardemb.export(folder / "export", model)
    assert torch.equal(model(sample)["a"], before)
    if not is_keyed:
        assert torch.equal(model.topk("a", before[:2], 1)[1][:, 0], sample["a"][:2])


def main():
    dist.init_process_group("gloo")
    folder, is_keyed = Path(sys.argv[1]), sys.argv[2] == "keyed"
    live(folder, is_keyed, 512)  # so that threads and modules have their memory
    cap_memory(3 * 4 * ROWS * DIM // 4 // dist.get_world_size())
    try:
        torch.empty(ROWS // dist.get_world_size(), DIM)
    except RuntimeError:
        live(folder, is_keyed, ROWS)
    else:
        sys.exit("the cap lets a whole shard through")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
