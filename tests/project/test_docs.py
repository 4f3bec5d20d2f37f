"""Runs the manual's `python` blocks on two ranks, follows its links, and reads the docstrings."""

import contextlib
import inspect
import os
import re
import tempfile

import pytest
import torch
import torch.distributed as dist
from support import ROOT
from workers import on_ranks

import shardemb

PAGES = {str(path.relative_to(ROOT)): path.read_text() for path in ROOT.glob("docs/*.md")}
PAGES |= {name: (ROOT / name).read_text() for name in ("README.md", "CHANGELOG.md")}
CODE = {page: re.findall(r"```python\n(.*?)```", text, re.S) for page, text in PAGES.items()}
CITED = re.compile(r"docs/[\w-]+\.md")

# What a page takes for granted.
SHARDED = """
model = torch.nn.ModuleDict({name: torch.nn.Embedding(40, 4) for name in ("item", "user")})
model["top"] = torch.nn.Linear(4, 1)
shardemb.parallelize(model.to(device), "column")
optimizer = table_optimizer = shardemb.optim.Adagrad(shardemb.table_parameters(model))
dense_optimizer = torch.optim.Adam(shardemb.dense_parameters(model))
scheduler, step = torch.optim.lr_scheduler.StepLR(optimizer, 10), 0
"""
GIVEN = {
    "docs/checkpoints.md": SHARDED,
    "docs/planning.md": SHARDED,
    "docs/trainers.md": SHARDED,
    "docs/uneven.md": """
shards = [torch.ones(3, 5, device=device), torch.ones(2, 8, device=device)]
send, shapes = [shards] * 2, [[(3, 5), (2, 8)]] * 2
part, sizes = torch.ones(2, 3, device=device), [2, 2]
loader = [torch.tensor([1])] * (1 + rank)
class Summed(torch.nn.Sequential):
    def forward(self, ids):
        return super().forward(ids).sum()
model = Summed(shardemb.Embedding(4, 2), torch.nn.Linear(2, 1)).to(device)
batch, dims, batch_size = {"ids": torch.arange(3, device=device)}, {"ids": 0}, 3
""",
}


@pytest.mark.parametrize("page", sorted(page for page, blocks in CODE.items() if blocks))
@on_ranks(2, kernels=["cpu"])
def test_the_code_of_a_page_runs(on, page):
    names = {"torch": torch, "shardemb": shardemb, "__name__": "page"}
    names |= {"device": on.device, "rank": on.rank, "world_size": on.size}
    with tempfile.TemporaryDirectory() as own, contextlib.ExitStack() as stack:
        folders = [own]
        dist.broadcast_object_list(folders)
        stack.callback(os.chdir, os.getcwd())
        os.chdir(folders[0])
        for block in (GIVEN.get(page, ""), *CODE[page]):
            exec(compile(block, page, "exec"), names)
        dist.barrier()


def test_every_link_leads_somewhere():
    def anchors(text):
        titles = re.findall(r"^#+ (.*)", text, re.M)
        return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}

    links = [
        (page, *link)
        for page, text in PAGES.items()
        for link in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", text)
    ]
    assert len(links) > 30
    for page, file, anchor in links:
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists(), (page, file)
        assert not anchor or anchor in anchors(target.read_text()), (page, file, anchor)


def test_every_page_is_listed_and_every_cited_page_exists():
    pages = {page for page in PAGES if page.startswith("docs/")}
    assert pages == set(CITED.findall(PAGES["README.md"]))
    folders = "benchmarks", "examples", "shardemb", "tests", "tools"
    sources = [ROOT / "setup.py", *(p for name in folders for p in (ROOT / name).rglob("*.py"))]
    cited = {(path, page) for path in sources for page in CITED.findall(path.read_text())}
    assert [(path, page) for path, page in sorted(cited) if page not in pages] == []


PUBLIC = {name: getattr(shardemb, name) for name in shardemb.__all__ if name != "optim"}
PUBLIC |= {name: getattr(shardemb.optim, name) for name in shardemb.optim.__all__}
# Their docstrings leave torch's arguments to torch's.
LIKE_TORCH = {
    "Embedding": torch.nn.Embedding,
    "EmbeddingBag": torch.nn.EmbeddingBag,
    "GradScaler": torch.amp.GradScaler,
}
NO_ERRORS_OF_THEIR_OWN = {"GradScaler", "dense_parameters", "table_parameters"}


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_documents_its_arguments_its_errors_and_an_example(name):
    def arguments(function):
        parameters = inspect.signature(function).parameters.values()
        return {p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}

    # Not `inspect.getdoc`, which would take a base class's.
    text = inspect.cleandoc(PUBLIC[name].__doc__ or "")
    own = arguments(PUBLIC[name]) - arguments(LIKE_TORCH.get(name, lambda: None))
    assert own - set(re.findall(r"\w+", text)) == set()
    assert name in NO_ERRORS_OF_THEIR_OWN or re.search(r"\b[Rr]aises?\b", text)
    assert re.search(rf"^    .*\b{name}(\(|\):)", text, re.M), "no indented example uses it"
