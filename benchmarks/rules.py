"""Whole steps with RowwiseAdam and FTRL against SparseAdam, and with a rule written in Python."""

import functools

import torch
from contenders import EPS, LR, stepping
from harness import Bench
from report import OURS, Figure
from workloads import SKEWS, WORKLOADS

from shardemb import optim


class OwnAdagrad(optim.RowOptimizer):
    state_per_element, elementwise = ("sum",), True

    def update(self, rows, grad, state, group):
        state["sum"].addcmul_(grad, grad)
        rows.addcdiv_(grad, state["sum"].sqrt().add_(EPS), value=-group["lr"])


class OwnRowwiseAdagrad(optim.RowOptimizer):
    state_per_row = ("sum",)

    def update(self, rows, grad, state, group):
        state["sum"] += grad.square().mean(1)
        rows.addcdiv_(grad, (state["sum"].sqrt() + EPS)[:, None], value=-group["lr"])


# Each with the optimizer that it is held against, and the most that it may take of that one's time.
RULES = {
    "RowwiseAdam": (functools.partial(optim.RowwiseAdam, eps=EPS), "SparseAdam", 1.1),
    "FTRL": (optim.FTRL, "SparseAdam", 1.1),
    "own Adagrad": (OwnAdagrad, "Adagrad", 2.5),
    "own row-wise Adagrad": (OwnRowwiseAdagrad, "row-wise Adagrad", 2.5),
}


def run(bench: Bench) -> None:
    for name in ("tiny", "onehot", "multihot", "narrow"):
        # Fewer rows, so that two copies of the tables fit with their state.
        workload = bench.sized(WORKLOADS[name].shrunk(1 if name in ("tiny", "onehot") else 4))
        for rule, (kind, built_in, target) in RULES.items():
            if not bench.wants(title := f"{rule} step {name}"):
                continue
            ours, theirs = (stepping(bench, workload, optimizer=own) for own in (None, built_in))
            ours.optimizer = kind(ours.parameters, LR)
            for variant, skew in SKEWS.items():
                batches, gradient = workload.draw(skew, bench.device), theirs.gradient
                for own in (ours, theirs):
                    own.load(batches, gradient)
                if rule.startswith("own") and not skew:
                    ours.step(0), theirs.step(0)
                    torch.testing.assert_close(ours.weights[0], theirs.weights[0])
                steps, figure = (
                    {OURS: ours.step, built_in: theirs.step},
                    Figure(f"ours ÷ {built_in}"),
                )
                bench.compare(
                    title, steps, variant=variant, figure=figure, target=target, seconds=1.5
                )
            del ours, theirs, own, steps
