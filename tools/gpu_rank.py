"""One of torchrun's ranks in the GPU check: `gpu_rank.py [example.py arguments...]`.

SHARDEMB_TEST_TRANSPORT names nccl or gloo. Without an example, it tries a few collectives that
don't involve shardemb.
"""

import os
import runpy
import sys
from datetime import timedelta
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist


def probe(transport: str, rank: int, size: int) -> None:
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
    dist.init_process_group(transport, timeout=timedelta(seconds=40))
    # Each rank sends rank r its own number, r + 1 times.
    sent, received = [peer + 1 for peer in range(size)], [rank + 1] * size
    output = torch.empty(sum(received), dtype=torch.int64, device=device)
    dist.all_to_all_single(output, torch.full((sum(sent),), rank, device=device), received, sent)
    total = torch.ones(1, device=device)
    dist.all_reduce(total)
    if output.tolist() != sorted([*range(size)] * (rank + 1)) or total.item() != size:
        sys.exit(f"{transport} delivered {output.tolist()} and {total.item()}")
    dist.destroy_process_group()


def run_example(transport: str, path: str, arguments: list[str]) -> None:
    # The examples choose NCCL where each rank of a node has a GPU of its own.
    os.environ["LOCAL_WORLD_SIZE"] = str(torch.cuda.device_count() + (transport == "gloo"))
    sys.argv, sys.path[0] = [path, *arguments], str(Path(path).parent)
    with mock.patch.object(dist, "init_process_group", wraps=dist.init_process_group) as joining:
        runpy.run_path(path, run_name="__main__")
    if (used := joining.call_args.kwargs["backend"]) != transport:
        sys.exit(f"the example ran over {used}, not over {transport}")


def main() -> None:
    transport, example = os.environ["SHARDEMB_TEST_TRANSPORT"], sys.argv[1:]
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if transport == "nccl" and size > (gpus := torch.cuda.device_count()) > 0:
        # NCCL refuses two ranks on one GPU, unless it takes them to be on different machines.
        # tests/workers.py does the same.
        os.environ["NCCL_HOSTID"] = f"shardemb-check-{rank // gpus}"
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_IB_DISABLE", "1")
    if example:
        run_example(transport, example[0], example[1:])
    else:
        probe(transport, rank, size)


if __name__ == "__main__":
    try:
        main()
    except (RuntimeError, ValueError) as error:
        if len(sys.argv) > 1:
            raise
        sys.exit(f"{type(error).__name__}: {error}")  # a refusal needs no traceback
