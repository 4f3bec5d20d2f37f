"""Records data/format_3 with release 0.2: `python release_0_2_recorder.py FOLDER`."""

import os
import sys
import tempfile

import released
import torch
import torch.distributed as dist
from released import ALL_STEPS, RECORDED_STEPS

import shardemb


def trained(case, size):
    model, optimizers = released.sharded(case, size)
    released.train(case, model, optimizers, range(RECORDED_STEPS))
    return model, optimizers


def record_pickles():
    runs = {case: trained(case, 1) for case in released.CASES}
    torch.save(runs, "modules.pt")
    states = {
        case: [part.state_dict() for part in (model, *optimizers)]
        for case, (model, optimizers) in runs.items()
    }
    torch.save(states, "state_dicts.pt")
    released.offloading_plan().save("plan.json")


def record_files(rank, store):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    copies = {}
    for case in released.DAILY:
        model, optimizers = trained(case, 2)
        shardemb.track_changes(model)
        shardemb.save(f"checkpoint_{case}", model, optimizers, extra={"case": case})
        for form in (None, "int8"):
            shardemb.export(released.export_name("export", case, form), model, quantize=form)
        copies[case] = shardemb.unshard(model)
        released.train(case, model, optimizers, range(RECORDED_STEPS, ALL_STEPS))
        for form in (None, "int8"):
            base, delta = (released.export_name(kind, case, form) for kind in ("export", "delta"))
            shardemb.export(delta, model, quantize=form, since=base)
    if rank == 0:
        torch.save(copies, "copies.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    # Torch stores a checkpoint's path in its index, so all paths are relative.
    os.makedirs(sys.argv[1])
    os.chdir(sys.argv[1])
    record_pickles()
    with tempfile.TemporaryDirectory() as temporary:
        torch.multiprocessing.spawn(record_files, (os.path.join(temporary, "store"),), nprocs=2)
