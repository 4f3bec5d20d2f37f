import copy
import json
import pickle
import random
from pathlib import Path

import pytest

from shardemb.layout.grid import Grid
from shardemb.layout.plan import Plan
from shardemb.layout.table import Table
from shardemb.planner.tables import plan_tables

VERSION_1 = Path(__file__).parents[1] / "data" / "plan_v1.json"
GRIDS = {
    "item": Grid([100, 35], [11, 11, 10], [[0, 1, 2], [2, 0, 1]]),
    "país": Grid([46], [32], None),
    "empty": Grid([0], [8], [[0]]),
}


def test_is_an_immutable_mapping():
    grids = dict(GRIDS)
    plan = Plan(grids, 4)
    grids.clear()
    assert dict(plan) == GRIDS
    assert list(plan) == list(GRIDS)
    with pytest.raises(AttributeError):
        plan.world_size = 5
    with pytest.raises(TypeError):
        plan["item"] = GRIDS["país"]
    assert plan != Plan(GRIDS, 5)
    assert hash(plan) == hash(Plan(dict(reversed(GRIDS.items())), 4))


@pytest.mark.parametrize(
    ("grids", "world_size", "error", "message"),
    [
        (GRIDS, 2, ValueError, "'item' names rank 2"),
        (GRIDS, 0, ValueError, "world_size"),
        (GRIDS, 4.0, TypeError, "world_size"),
        ({"a": "row"}, 4, TypeError, "'a' needs a Grid"),
        ({"": GRIDS["item"]}, 4, ValueError, "name"),
        ([], 4, TypeError, "grids"),
    ],
)
def test_refuses_bad_arguments(grids, world_size, error, message):
    with pytest.raises(error, match=message):
        Plan(grids, world_size)


def test_prints_a_table_per_rank():
    assert str(Plan(GRIDS, 4)).splitlines() == [
        "3 tables on 4 ranks",
        "",
        "rank  table  rows     columns",
        " all  país   0:46     0:32",
        " all  empty  0:0      0:8",
        "   0  item   0:100    0:11",
        "      item   100:135  11:22",
        "   1  item   0:100    11:22",
        "      item   100:135  22:32",
        "   2  item   0:100    22:32",
        "      item   100:135  0:11",
        "   3  -",
    ]


def test_round_trips(tmp_path):
    made = plan_tables([Table('a "b"\n\ud800', 10**6, 64), Table("c", 3, 5)], 3, batch_size=64)
    for plan in (made, Plan(GRIDS, 4), Plan({}, 1)):
        plan.save(tmp_path / "plan.json")
        for twin in (
            Plan.load(tmp_path / "plan.json"),
            Plan.from_json(plan.to_json()),
            Plan.from_json("\ufeff" + plan.to_json()),
            Plan.from_json(plan.to_json().encode("utf-16")),
            pickle.loads(pickle.dumps(plan)),
            copy.deepcopy(plan),
        ):
            assert twin == plan
            assert str(twin) == str(plan)


def test_reads_version_1():
    plan = Plan.load(VERSION_1)
    assert plan == Plan(GRIDS, 3)
    assert "Busiest rank: 3 us per step (modelled), 50.0% above the mean" in str(plan)
    assert "Fullest rank: 13 kB, of 36 kB in all" in str(plan)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 3', "version 3.*upgrade"),
        ('"version": 1', '"version": true', "its version is True"),
        ("shardemb.plan", "other", "not a shardemb plan"),
        ('"world_size": 3', '"world_size": 2', "'item' names rank 2"),
        ('"empty"', '"item"', "'item' appears twice"),
        ("[100, 35]", "[100.0, 35]", "'item'.*integers"),
        ("[100, 35]", "[135]", "'item'.*owners must be"),
        ("[100, 35]", f"[100, {10**30}]", "'item' is larger"),
        (', "owners": null', "", "'país' needs"),
        ("11000", "NaN", '"memory" must'),
        ("{", "[" * 100_000, "not valid JSON"),
    ],
    ids=lambda value: value[:20],
)
def test_names_the_damage(tmp_path, old, new, message):
    path = tmp_path / "bad.json"
    path.write_text(VERSION_1.read_text().replace(old, new, 1))
    with pytest.raises(ValueError, match=f"bad.json: .*{message}"):
        Plan.load(path)


def test_a_file_that_does_not_decode_names_the_fix():
    with pytest.raises(ValueError, match="not text in UTF-8 .*save it"):
        Plan.from_json('{"país": 1}'.encode("cp1252"))


def test_refuses_every_truncation():
    text = VERSION_1.read_text().rstrip()
    for length in range(len(text)):
        with pytest.raises(ValueError, match="not valid JSON"):
            Plan.from_json(text[:length])


def with_a_value_replaced(value, rng):
    if not isinstance(value, dict | list) or not value or rng.random() < 0.15:
        odd = [None, True, -1, 0, 2, 1.5, 10**400, float("inf"), "", "x", [], {}, [[]], [None]]
        return rng.choice(odd)
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.1:
        del value[key]
    else:
        value[key] = with_a_value_replaced(value[key], rng)
    return value


def test_fuzzed_files_load_or_raise_value_error():
    rng, content, loaded = random.Random(0), VERSION_1.read_bytes(), 0
    for attempt in range(3000):
        if attempt % 2:
            at = rng.randrange(len(content))
            damaged = content[:at] + rng.randbytes(rng.randrange(3)) + content[at + 1 :]
        else:
            damaged = json.dumps(with_a_value_replaced(json.loads(content), rng))
        try:
            plan = Plan.from_json(damaged)
        except ValueError:
            continue
        loaded += 1
        assert str(Plan.from_json(plan.to_json())) == str(plan)
    assert 0 < loaded < 1500
