"""Small trainings, whose files are kept in data/format_N as releases wrote them.

Commit bde8a61 wrote the first folder and 13ef231 the second. Both called themselves 0.1.0.
Release 0.2 wrote the third.
The stored pickles name the modules below by class and attribute, so keep those names.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import shardemb
from shardemb import Grid, KeyedTable, Table

DATA = Path(__file__).parent / "data"
RECORDED_STEPS, ALL_STEPS = 2, 4

# One batch of keys for each step. With `min_count=2`, four keys are waiting when the files are
# written. Three of them are stored in the later steps, and so is one that is new by then.
KEYS = [
    [-7, -7, 2**63 - 1, 5, 2**40, 0],
    [-7, 2**63 - 1, 0, 0, -(2**63), 11],
    [5, -7, 13, 13, 0, 17],
    [-(2**63), 5, 2**63 - 1, 13, 11, 19],
]


class RowwiseAdagrad(torch.optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            gradient, state = weight.grad.to_dense(), self.state[weight]
            state["sum"] = state.get("sum", 0) + gradient.square().mean(1, keepdim=True)
            weight -= self.param_groups[0]["lr"] * gradient / (state["sum"].sqrt() + 1e-10)


class PlainCollection(nn.Module):
    """Torch's modules, with the batches and the state dict's keys of a collection."""

    def __init__(self, tables):
        super().__init__()
        # `add_module` refuses a name that has a dot, or that is an attribute.
        self._modules.update(tables)

    def forward(self, batch):
        return {name: table(batch[name]) for name, table in self._modules.items()}


class ScaledEmbedding(nn.Embedding):
    def __init__(self):
        super().__init__(7, 4)
        self.scale, self.shift = 0.5, nn.Parameter(torch.zeros(4))

    def forward(self, ids):
        return super().forward(ids) * self.scale + self.shift


class TiedHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(7, 4), nn.Linear(4, 7)
        self.head.weight = self.embedding.weight

    def forward(self, ids):
        return self.head(self.embedding(ids))


class Ranker(nn.Module):
    def __init__(self, tables):
        super().__init__()
        self.tables, self.head = tables, nn.Linear(4, 2, bias=False)

    def forward(self, ids):
        return self.head(self.tables({"a": ids})["a"])


class Halved(shardemb.Embedding):
    def forward(self, ids):
        return super().forward(ids) / 2


class Viewing(nn.Module):
    """It keeps views of a weight, which release 0.1 followed."""

    def __init__(self, halved):
        super().__init__()
        self.halved, self.table = halved, nn.Embedding(7, 4)
        self.some, self.last = self.table.weight[1:5], self.table.weight.detach()[6]

    def forward(self, ids):
        return (self.halved(ids) + self.table(ids)) @ self.some.T + self.last


def _bag():
    return nn.EmbeddingBag(7, 4, mode="sum")


def _tied_tables():
    first, second = nn.Embedding(7, 4, sparse=True), nn.EmbeddingBag(7, 4, sparse=True)
    second.weight = first.weight
    return nn.ModuleDict({"first": first, "second": second, "head": nn.Linear(4, 2)})


def _two_tables(layout, size, **options):
    last = size - 1
    grids = {"a": Grid([3, 4], [1, 3], [[0, last], [last, 0]]), "b-c": "replicate"}
    tables = [Table("a", 7, 4), Table("b-c", 7, 2, pooling=None)]
    return shardemb.EmbeddingCollection(tables, grids if layout == "grids" else layout, **options)


def _keyed_tables(layout, size):
    tables = [KeyedTable("user", 4, min_count=2), Table("a", 7, 4)]
    return shardemb.EmbeddingCollection(tables, layout, seed=5)


def ids_of(step):
    return (torch.tensor([[0, 6], [1, 1], [3, 6]]) + 2 * step) % 7


def _loss(*outputs):
    return sum((rows - 1).square().sum() for rows in outputs)


def _module_loss(model, step):
    return _loss(model(ids_of(step)))


def _loss_of_features(*names):
    def loss(model, step):
        outputs = model(dict.fromkeys(names, ids_of(step)))
        return _loss(*(outputs[name] for name in names))

    return loss


def _tied_loss(model, step):
    return _loss(model.head(model.first(ids_of(step)).sum(1) + model.second(ids_of(step))))


def _keyed_loss(model, step):
    # Keys are counted over all ranks, so here the ranks divide one batch between them.
    rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    batch = {"user": torch.tensor(KEYS[step]), "a": ids_of(step).flatten()}
    return size * _loss(model({name: ids[rank::size] for name, ids in batch.items()}).values)


def _one(kind):
    return lambda model: [kind(model.parameters(), 0.1)]


def _adam_on_head(kind):
    def optimizers(model):
        tables = [p for name, p in model.named_parameters() if not name.startswith("head.")]
        return [kind(tables, 0.1), torch.optim.Adam(model.head.parameters(), 0.05)]

    return optimizers


@dataclass
class Case:
    # The layout in which the files were written.
    layout: str
    optimizers: Callable
    # The unsharded model, and optimizers that train it alike. They are None where torch has no
    # such training, and the release's own results are stored instead.
    plain: Callable | None = None
    plain_optimizers: Callable | None = None
    # Takes the layout and the number of ranks. The default is `parallelize` of the plain model.
    build: Callable | None = None
    loss: Callable = _module_loss


def _collection(optimizer, plain_optimizer, **options):
    return Case(
        "grids",
        _one(optimizer),
        lambda: PlainCollection({"a": _bag(), "b-c": nn.Embedding(7, 2)}),
        _one(plain_optimizer),
        lambda layout, size: _two_tables(layout, size, **options),
        _loss_of_features("a", "b-c"),
    )


def _fused_tables():
    tables = nn.ModuleList([nn.Embedding(7, 4), _bag(), nn.Embedding(7, 2)])
    # A pickle stores such a reference to a weight in a way of its own.
    tables.weights = [tables[0].weight]
    return tables


def viewing(is_sharded):
    """The optimizers and the model. Its loss is that of the case "head"."""
    if is_sharded:
        halved = Halved.from_pretrained(_filled(nn.Embedding(7, 4)).weight, False, sharding="row")
    else:
        halved = _filled(nn.Embedding(7, 4))
        halved.register_forward_hook(lambda _, ids, rows: rows / 2)
    model = Viewing(halved)
    _filled(model.table)
    if is_sharded:
        shardemb.parallelize(model, Grid([3, 4], [1, 3], [[0, 1], [1, 0]]))
    ours = shardemb.optim.Adagrad if is_sharded else torch.optim.Adagrad
    return [ours(halved.parameters(), 0.1), torch.optim.Adam(model.table.parameters(), 0.1)], model


ODD_NAMES = "user.id", "type"

CASES = {
    "embedding": Case(
        "row",
        _one(shardemb.optim.SGD),
        lambda: nn.Embedding(7, 4, padding_idx=1),
        _one(torch.optim.SGD),
        lambda layout, size: shardemb.Embedding(7, 4, padding_idx=1, sharding=layout),
    ),
    "bag": Case(
        "column",
        _one(shardemb.optim.Adagrad),
        lambda: nn.EmbeddingBag(7, 4),
        _one(torch.optim.Adagrad),
        lambda layout, size: shardemb.EmbeddingBag(7, 4, sharding=layout),
    ),
    "collection": _collection(shardemb.optim.RowwiseAdagrad, RowwiseAdagrad),
    "static": _collection(torch.optim.Adam, torch.optim.Adam, static_shapes=True),
    "tied": Case(
        "row",
        _adam_on_head(shardemb.optim.SparseAdam),
        _tied_tables,
        _adam_on_head(torch.optim.SparseAdam),
        loss=_tied_loss,
    ),
    "keyed_row": Case("row", _one(shardemb.optim.Adagrad), build=_keyed_tables, loss=_keyed_loss),
    "keyed_column": Case(
        "column", _one(shardemb.optim.RowwiseAdagrad), build=_keyed_tables, loss=_keyed_loss
    ),
    "head": Case("row", _one(torch.optim.Adam), TiedHead, _one(torch.optim.Adam)),
    "subclass": Case(
        "table", _one(torch.optim.Adagrad), ScaledEmbedding, _one(torch.optim.Adagrad)
    ),
    "fused": Case(
        "row",
        _one(shardemb.optim.SGD),
        _fused_tables,
        _one(torch.optim.SGD),
        lambda layout, size: shardemb.parallelize(_fused_tables(), layout, fuse=True),
        lambda model, step: _loss(*[table(ids_of(step)) for table in model]),
    ),
    # A state dict lacks the seed of the stochastic rounding, so it is given here.
    "bfloat16": Case(
        "row",
        _one(shardemb.optim.Adagrad),
        build=lambda layout, size: shardemb.Embedding(
            7, 4, dtype=torch.bfloat16, sharding=layout, seed=5
        ),
    ),
    "sparse": Case(
        "row",
        _one(torch.optim.SparseAdam),
        lambda: nn.Embedding(7, 4, sparse=True),
        _one(torch.optim.SparseAdam),
    ),
    "names": Case(
        "row",
        _one(shardemb.optim.Adagrad),
        lambda: PlainCollection({name: _bag() for name in ODD_NAMES}),
        _one(torch.optim.Adagrad),
        lambda layout, size: shardemb.EmbeddingCollection(
            [Table(name, 7, 4) for name in ODD_NAMES], layout
        ),
        _loss_of_features(*ODD_NAMES),
    ),
    "combined": Case(
        "column",
        lambda model: [shardemb.optim.Combined(*_adam_on_head(shardemb.optim.Adagrad)(model))],
        lambda: Ranker(PlainCollection({"a": _bag()})),
        _adam_on_head(torch.optim.Adagrad),
        lambda layout, size: Ranker(shardemb.EmbeddingCollection([Table("a", 7, 4)], layout)),
    ),
}

# The cases of each format. Each has pickles and state dicts from one rank and from two, and a
# checkpoint from two.
CASES_OF = {1: ["embedding", "bag", "collection", "static", "tied"], 2: list(CASES)}

# Format 2 has these as well. A folder takes over a kilobyte for each value, so not all cases do.
ONE_RANK_CHECKPOINTS = ["bag", "keyed_row"]
# By the number of ranks.
DCP_FOLDERS = {1: ["bag"], 2: ["collection", "head", "keyed_row", "names"]}
# Pairs of a case and `quantize`, for both `export` and `unshard`.
SERVED = [
    *((case, form) for case in ("collection", "keyed_row", "head") for form in (None, "int8")),
    ("bag", "int8"),
    ("combined", None),
]
# A case and the options of `data_parallel`. On two ranks, each got another class of wrapper.
WRAPPED = {
    "module": ("head", {}),
    "collection": ("combined", {}),
    "unused": ("combined", {"find_unused_parameters": True}),
}

# Format 3 has a checkpoint of these from two ranks, and exports with a delta from each.
DAILY = ["collection", "keyed_row", "head", "combined"]


def export_name(kind, case, form):
    return f"{kind}_{case}_{form or 'float'}.safetensors"


def _filled(model):
    for parameter in model.parameters():
        parameter.data.copy_(torch.arange(parameter.numel()).view_as(parameter) * 5 % 11 / 8 - 0.6)
    return model


def sharded(case, size, layout=None):
    """A new model and its optimizers. In the recorded layout, unless another is given."""
    spec = CASES[case]
    layout = layout or spec.layout
    model = spec.build(layout, size) if spec.build else shardemb.parallelize(spec.plain(), layout)
    if spec.plain:
        shardemb.load_full_state_dict(model, _filled(spec.plain()).state_dict())
    return model, spec.optimizers(model)


def train(case, model, optimizers, steps):
    for step in steps:
        CASES[case].loss(model, step).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def unsharded(case, steps):
    """Torch's own model after so many steps."""
    model = _filled(CASES[case].plain())
    train(case, model, CASES[case].plain_optimizers(model), range(steps))
    return model


def expected_state(case, steps):
    """The full state dict after `RECORDED_STEPS` or `ALL_STEPS`, found without shardemb."""
    if CASES[case].plain:
        return unsharded(case, steps).state_dict()
    return torch.load(DATA / "format_2/unbroken_runs.pt")[case][steps]


def assert_state(case, state, steps):
    # Float32's tolerances, since those of bfloat16 would hide another stochastic rounding.
    expected, options = expected_state(case, steps), {"rtol": 1.3e-6, "atol": 1e-5}
    torch.testing.assert_close(state, expected, **options, msg=lambda text: f"{case}: {text}")


def assert_trains_on(case, model, optimizers):
    assert_state(case, shardemb.full_state_dict(model), RECORDED_STEPS)
    train(case, model, optimizers, range(RECORDED_STEPS, ALL_STEPS))
    assert_state(case, shardemb.full_state_dict(model), ALL_STEPS)


def another_layout(case):
    return "row" if CASES[case].layout == "column" else "column"


def initial_values(sharding):
    """From given seeds, and from torch's generator."""
    dtypes = torch.float32, torch.float64, torch.bfloat16, torch.float16
    tables = [Table(str(dtype)[6:], 5, 7, dtype=dtype, init_std=0.5) for dtype in dtypes]
    torch.manual_seed(11)
    model = nn.ModuleDict(
        {
            "seeded": shardemb.Embedding(5, 7, padding_idx=2, sharding=sharding, seed=3),
            "collection": shardemb.EmbeddingCollection(tables, sharding, seed=-4),
            "bag": shardemb.EmbeddingBag(5, 7, sharding=sharding),
            "meta": shardemb.parallelize(nn.Embedding(5, 7, device="meta"), sharding),
        }
    )
    return dict(shardemb.full_state_dict(model))


def planned():
    """A model whose layout the planner chooses, on two ranks otherwise than for format 1."""
    tables = [Table("a", 5000, 1, pooling=None), Table("b", 7, 2), Table("c", 5, 2)]
    model = nn.ModuleDict({"tables": shardemb.EmbeddingCollection(tables, seed=1)})
    return model, shardemb.optim.RowwiseAdagrad(model.parameters(), 0.1)


def train_planned(model, optimizer, steps):
    for step in steps:
        ids = torch.tensor([[0, 4], [1, step]])
        outputs = model.tables({"a": ids * 1000, "b": ids, "c": ids})
        sum((rows - 1).square().sum() for _, rows in outputs.items()).backward()
        optimizer.step()
        optimizer.zero_grad()


def values():
    """The public classes that compare by value."""
    grid = Grid([3, 4], [1, 3], [[0, 1], [1, 0]])
    return [
        grid,
        shardemb.Plan({"a": grid, "b": Grid([2], [2], None)}, 2),
        Table("a", 7, 4, "mean", ["x", "y"], torch.bfloat16, padding_idx=-1, max_norm=2.0),
        shardemb.PackLayout([(2, 3), (1, 4)]),
        shardemb.PackLayout([(2, 3), (1, 4)], "max"),
    ]


def planned_tables():
    """Those of format 2's plan file, which is for two ranks."""
    return [Table("a", 7, 4), Table("b", 5000, 8), KeyedTable("user", 4, expected_keys=2048)]


def offloading_plan():
    grids = {"a": Grid([7], [4], None), "b": Grid([2500, 2500], [8], [[0], [1]])}
    return shardemb.Plan(grids, 2, offloaded=["b"])
