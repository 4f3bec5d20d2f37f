"""What release 0.2 wrote still loads, trains on and serves as the unsharded model does."""

import pytest
import released
import safetensors.torch
import torch
from released import (
    ALL_STEPS,
    CASES,
    DAILY,
    RECORDED_STEPS,
    another_layout,
    assert_trains_on,
    export_name,
)
from workers import on_ranks

import shardemb

FOLDER = released.DATA / "format_3"


def test_pickled_modules_and_optimizers():
    runs = torch.load(FOLDER / "modules.pt", weights_only=False)
    assert list(runs) == list(CASES)
    for case, run in runs.items():
        assert_trains_on(case, *run)


def test_state_dicts():
    saved = torch.load(FOLDER / "state_dicts.pt", weights_only=False)
    assert list(saved) == list(CASES)
    for case, states in saved.items():
        model, optimizers = released.sharded(case, 1)
        for part, state in zip((model, *optimizers), states, strict=True):
            part.load_state_dict(state)
        assert_trains_on(case, model, optimizers)


@on_ranks(1, 2, kernels=["cpu"])
def test_a_checkpoint_trains_on_and_its_days_export_is_a_base(on, tmp_path):
    for case in DAILY:
        model, optimizers = released.sharded(case, on.size, another_layout(case))
        assert shardemb.load(FOLDER / f"checkpoint_{case}", model, optimizers) == {"case": case}
        shardemb.track_changes(model)
        served = shardemb.unshard(model)
        assert_trains_on(case, model, optimizers)
        shardemb.export(tmp_path / case, model, since=FOLDER / export_name("export", case, None))
        if on.rank == 0:
            shardemb.apply_delta(served, tmp_path / case)
            assert_served(case, served.state_dict(), ALL_STEPS)


def assert_served(case, state, steps, atol=1e-5):
    """A server has no use for the keys that wait."""
    expected = released.expected_state(case, steps)
    keys = [key for key in expected if "waiting" not in key and "counts" not in key]
    unpack = torch.ops.quantized.embedding_bag_byte_unpack
    found = {k: unpack(state[k]) if state[k].dtype == torch.uint8 else state[k] for k in keys}
    torch.testing.assert_close(found, {key: expected[key] for key in keys}, rtol=0, atol=atol)


@pytest.mark.parametrize(("form", "atol"), [(None, 1e-5), ("int8", 0.02)])
def test_exports_and_their_deltas(form, atol):
    for case in DAILY:
        base, delta = (FOLDER / export_name(kind, case, form) for kind in ("export", "delta"))
        state = safetensors.torch.load_file(base)
        assert_served(case, state, RECORDED_STEPS, atol)
        shardemb.apply_delta(state, delta, onto=base)
        assert_served(case, state, ALL_STEPS, atol)


def test_pickled_plain_copies_take_a_delta():
    copies = torch.load(FOLDER / "copies.pt", weights_only=False)
    assert list(copies) == DAILY
    for case, plain in copies.items():
        assert_served(case, plain.state_dict(), RECORDED_STEPS)
        shardemb.apply_delta(plain, FOLDER / export_name("delta", case, None))
        assert_served(case, plain.state_dict(), ALL_STEPS)


def test_a_plan_file_that_offloads():
    assert shardemb.Plan.load(FOLDER / "plan.json") == released.offloading_plan()
