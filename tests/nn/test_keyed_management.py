"""Listing, setting, removing and limiting a keyed table's keys."""

import pytest
import torch
from keyed_oracle import KEYS, Oracle, initial_rows, optimizer_for
from workers import on_ranks

import shardemb
from shardemb import EmbeddingCollection, KeyedTable, Table

LAYOUTS = "row", "column", "table"


class Managed:
    """A table and its oracle. All ranks train on the same bags, so their mean is one's gradient."""

    def __init__(self, on, sharding, rule="Adagrad", offload=None, **options):
        self.on, spec = on, KeyedTable("t", 6, dtype=torch.float64, offload=offload, **options)
        self.tables = EmbeddingCollection([spec], sharding, seed=1, device=on.device)
        self.optimizer = optimizer_for(rule, self.tables.parameters())
        self.oracle = Oracle(spec, initial_rows(self.tables, spec), rule)

    def step(self, *bags):
        ids = torch.tensor([key for bag in bags for key in bag], device=self.on.device)
        lengths = torch.tensor(list(map(len, bags)), device=self.on.device)
        rows = self.tables(shardemb.Batch(["t"], ids, lengths))["t"]
        bags = [[key for key in bag if key != self.oracle.spec.padding_key] for bag in bags]
        expected = torch.stack([self.oracle.look_up(bag) for bag in bags])
        torch.testing.assert_close(rows.detach().cpu(), expected)
        rows.sin().sum().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        for bag, row in [*zip(bags, expected, strict=True)] * self.on.size:
            self.oracle.add_gradient(bag, None, row.cos() / self.on.size)
        self.oracle.has_gradient = True
        self.oracle.step()
        self.oracle.zero_grad()

    def forget(self, keys):
        for key in keys:
            for own in (self.oracle.rows, self.oracle.states, self.oracle.counts):
                own.pop(key, None)

    def check(self):
        self.oracle.check(shardemb.full_state_dict(self.tables))
        keys = self.tables.keys("t")
        assert (keys.tolist(), keys.device.type) == (sorted(self.oracle.rows), "cpu")


@pytest.mark.parametrize("sharding", LAYOUTS)
@on_ranks(1, 2, 3)
def test_upserted_and_evicted_keys_train_on_as_new_ones(on, sharding, tmp_path):
    offload = tmp_path if sharding == "table" else None
    run = Managed(on, sharding, offload=offload, min_count=2 * on.size)
    run.check()
    run.step(KEYS[:8], KEYS[:4])  # four are stored, and four wait
    given = [KEYS[0], KEYS[5], KEYS[12], KEYS[0], KEYS[13 + on.rank]]
    rows = torch.arange(5.0)[:, None].expand(5, 6) + 10 * on.rank
    run.tables.upsert("t", *((torch.tensor(given), rows) if on.rank != 2 else ()))
    for rank in range(min(on.size, 2)):
        for place, key in enumerate([*given[:4], KEYS[13 + rank]]):
            run.forget([key])
            run.oracle.rows[key] = torch.full((6,), place + 10.0 * rank, dtype=torch.float64)
            run.oracle.last[key] = run.oracle.steps
    run.check()
    run.step(KEYS[:6], KEYS[12:14])
    gone = [KEYS[1], KEYS[12], KEYS[7], KEYS[20], KEYS[1]]
    mine = torch.tensor(gone, device=on.device) if on.rank == on.size - 1 else None
    assert run.tables.evict("t", keys=mine) == 2
    run.forget(gone)
    run.check()
    run.step(KEYS[:14], KEYS[:2])
    run.check()


@pytest.mark.parametrize("sharding", LAYOUTS[:2])
@on_ranks(1, 2)
def test_a_step_beyond_max_keys_evicts_to_nine_tenths(on, sharding):
    run = Managed(on, sharding, "SparseAdam", max_keys=12)
    for keys, left in ((KEYS[:7], 7), (KEYS[5:12], 12), (KEYS[11:13], 10), (KEYS, 10)):
        run.step(keys)
        if len(run.oracle.rows) > 12:
            run.oracle.evict(keep=10)
        assert len(run.oracle.rows) == left
        run.check()


@pytest.mark.parametrize(("pooling", "padding"), [("mean", -1), ("sum", 0), ("mean", -(2**63))])
@on_ranks(1, 2)
def test_the_padding_key_is_zeros_outside_the_mean_and_never_stored(on, pooling, padding):
    for sharding in LAYOUTS[: on.size]:
        run = Managed(on, sharding, pooling=pooling, padding_key=padding)
        for _ in range(2):
            run.step([padding, 3, padding, 2**33], [padding], [], [1, 3] * 20 + [padding] * 30)
        run.tables.upsert("t", torch.tensor([padding]), torch.ones(1, 6))
        run.check()
        bags = torch.tensor([[3, padding, 1], [padding] * 3, [77, padding, 3]])
        served = shardemb.unshard(run.tables.eval())({"t": bags})["t"]
        torch.testing.assert_close(served, run.tables({"t": bags.to(on.device)})["t"].cpu())


@on_ranks(1, 2)
def test_uint64_ids_are_the_keys_with_their_bits(on):
    tables = EmbeddingCollection([KeyedTable("t", 4), Table("u", 9, 4)], "row", device=on.device)
    signed = torch.tensor([-1, 5, -(2**63)])
    unsigned, rows = signed.view(torch.uint64), torch.arange(12.0).view(3, 4)
    tables.upsert("t", unsigned, rows)
    assert tables.keys("t").tolist() == sorted(signed.tolist())
    batch = {"t": unsigned, "u": torch.arange(3).view(torch.uint64)}
    assert torch.equal(tables({k: v.to(on.device) for k, v in batch.items()})["t"].cpu(), rows)
    assert torch.equal(shardemb.unshard(tables)(batch)["t"], rows)
    assert tables.evict("t", keys=unsigned[:1]) == 1


@pytest.mark.parametrize("sharding", LAYOUTS)
@on_ranks(1, 2)
def test_statistics_count_the_ids_that_were_not_stored(on, sharding):
    specs = [Table("u", 9, 4), KeyedTable("t", 4)]
    tables = EmbeddingCollection(specs, sharding, device=on.device)
    tables.upsert("t", torch.arange(10), torch.ones(10, 4))
    ids = torch.arange(7, 19, device=on.device)
    for training in (True, False):
        tables.train(training)({"t": ids, "u": ids % 9}).values.sum().item()
        found = tables.statistics(reset=True)
        assert list(found.unknown_by_table) == ["t"]
        assert 4 * sum(found.unknown_by_table["t"]) == 3 * sum(found.ids_by_table["t"]) > 0


@on_ranks(2, kernels=["cpu"])
def test_one_ranks_bad_arguments_raise_on_all_and_change_nothing(on):
    tables = EmbeddingCollection([KeyedTable("t", 4), Table("u", 9, 4)], "row")
    keys, rows = torch.arange(3), torch.ones(3, 4)
    for error, match, given in (
        (ValueError, r"shape \(2, 4\), not \(3, 4\)", (keys, rows[:2])),
        (TypeError, "floating-point", (keys, rows.long())),
        (TypeError, "floating-point", (keys, None)),
        (TypeError, "keys", (keys.float(), rows)),
    ):
        with pytest.raises(error, match=match):
            tables.upsert("t", *(given if on.rank else (keys, rows)))
    with pytest.raises(TypeError, match="keys"):
        tables.evict("t", keys=[1] if on.rank else None)
    for call in (tables.keys, tables.upsert, tables.evict):
        with pytest.raises((TypeError, ValueError), match="keyed|KeyedTable"):
            call("u")
    assert tables.num_keys("t") == 0
    for option, value in (("max_keys", 0), ("max_keys", 1.5), ("padding_key", 2**64)):
        with pytest.raises((TypeError, ValueError), match=option):
            KeyedTable("t", 4, **{option: value})
