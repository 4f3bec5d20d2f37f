"""Records data/format_2. With 13ef231 on PYTHONPATH: `python release_0_1_recorder.py FOLDER`.

It calls what only that release has, so no test imports it. At that commit, released.py has the
recorder of data/format_1.
"""

import functools
import os
import pickle
import sys
import tempfile
from pathlib import Path

import released
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from released import ALL_STEPS, CASES, RECORDED_STEPS
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

import shardemb


def trained(case, size, wrap=lambda model: model):
    model, optimizers = released.sharded(case, size)
    model = wrap(model)
    released.train(case, model, optimizers, range(RECORDED_STEPS))
    return model, optimizers


def record_files_of_each_rank(runs, rank, size):
    torch.save(runs, f"modules_{rank}_of_{size}.pt")
    states = {
        case: [part.state_dict() for part in (model, *optimizers)]
        for case, (model, optimizers) in runs.items()
    }
    torch.save(states, f"state_dicts_{rank}_of_{size}.pt")
    for name, (case, options) in released.WRAPPED.items():
        wrap = functools.partial(shardemb.data_parallel, **options)
        torch.save(trained(case, size, wrap), f"wrapped_{name}_{rank}_of_{size}.pt")


def record_own_classes(rank):
    optimizers, model = released.viewing(is_sharded=True)
    released.train("head", model, optimizers, range(RECORDED_STEPS))
    torch.save((optimizers, model), f"own_classes_{rank}_of_2.pt")


def record_folders(runs, size):
    for case in CASES if size > 1 else released.ONE_RANK_CHECKPOINTS:
        folder = f"checkpoint_{case}" if size > 1 else f"one_rank_checkpoint_{case}"
        shardemb.save(folder, *runs[case], extra={"case": case})
    for case in released.DCP_FOLDERS[size]:
        model, [optimizer] = runs[case]
        folder = Path(f"dcp_{case}_of_{size}")
        dcp.save(model.state_dict(), checkpoint_id=folder / "model")
        dcp.save(get_optimizer_state_dict(model, optimizer), checkpoint_id=folder / "optimizer")


def record_served_models(runs, rank, size):
    copies = {}
    for case, form in released.SERVED:
        name = f"export_{case}_{form or 'float'}_of_{size}.safetensors"
        shardemb.export(name, runs[case][0], quantize=form)
        copies[case, form] = shardemb.unshard(runs[case][0], quantize=form)
    if rank == 0:
        torch.save(copies, f"plain_copies_of_{size}.pt")


def record_unbroken_runs():
    """The oracle of the cases that torch can't train."""
    states = {case: {} for case, spec in CASES.items() if not spec.plain}
    for case in states:
        for steps in (RECORDED_STEPS, ALL_STEPS):
            model, optimizers = released.sharded(case, 1)
            released.train(case, model, optimizers, range(steps))
            states[case][steps] = dict(shardemb.full_state_dict(model))
    torch.save(states, "unbroken_runs.pt")


def record_other_objects(runs):
    plan = shardemb.make_plan(released.planned_tables(), 2, batch_size=8)
    plan.save("plan.json")
    module = runs["embedding"][0]
    objects = {
        "values": released.values(),
        "batch": shardemb.Batch(["a"], torch.tensor([6, 0, 2]), torch.tensor([1, 2])),
        "plan": plan,
        "tables": released.planned_tables(),
        "statistics": module.statistics(),
        "keyed statistics": runs["keyed_row"][0].statistics(),
        "shards": module.local_shards(),
        "scaler": shardemb.GradScaler("cpu", 4.0),
    }
    Path("objects.pickle").write_bytes(pickle.dumps(objects))


def record(rank, size, store):
    if size > 1:
        dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=size)
    runs = {case: trained(case, size) for case in CASES}
    if size == 1:
        record_unbroken_runs()
        record_other_objects(runs)
    record_files_of_each_rank(runs, rank, size)
    record_folders(runs, size)
    record_served_models(runs, rank, size)
    if size > 1:
        record_own_classes(rank)
        dist.destroy_process_group()


if __name__ == "__main__":
    # Torch stores a checkpoint's path in its index, so all paths are relative.
    os.makedirs(sys.argv[1])
    os.chdir(sys.argv[1])
    record(0, 1, None)
    with tempfile.TemporaryDirectory() as temporary:
        torch.multiprocessing.spawn(record, (2, os.path.join(temporary, "store")), nprocs=2)
