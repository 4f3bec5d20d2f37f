"""An optimizer whose rule the `update` kernel applies, as it sums each row's gradients."""

from __future__ import annotations

import math
import warnings
from typing import Any, ClassVar

import torch

from shardemb.gradient.sums import Rule
from shardemb.layout.table import sum_dtype
from shardemb.optim.base import Part, TableOptimizer
from shardemb.runtime import streams
from shardemb.table.shards import Shards
from shardemb.table.storage import Commit

# A param group or torch's state dict may bring these. They must be 0 where a rule lacks them.
_OTHER_OPTIONS = (
    *("momentum", "nesterov", "dampening", "lr_decay", "initial_accumulator_value"),
    *("maximize", "amsgrad", "decoupled_weight_decay", "weight_decay", "l1", "l2"),
)
_NUMBERS = "lr", "eps", "weight_decay", "initial_accumulator_value", "beta", "l1", "l2"


class FusedOptimizer(TableOptimizer):
    _rule: ClassVar[str]

    def _check_options(self, group: dict[str, Any]) -> None:
        for name in _OTHER_OPTIONS:
            if group.get(name) and name not in self.defaults:
                kind = type(self).__name__.removeprefix("Sharded")
                raise ValueError(f"shardemb's {kind} doesn't support {name}")
        for name in _NUMBERS:
            if not 0 <= group.get(name, 0) < math.inf:
                raise ValueError(f"{name} must be finite and at least 0, not {group[name]}")
        betas = group.get("betas", (0, 0))
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"betas must be two numbers from 0 up to 1, not {betas}")

    def _plan_update(
        self, part: Part, shards: Shards, tables: list[int], skip: torch.Tensor | None
    ) -> Commit:
        group, device = self.param_groups[part.group], shards.device
        lr, lr_tensor, get = group["lr"], None, group.get
        if isinstance(lr, torch.Tensor) and lr.device == device:
            lr_tensor = lr.detach().to(sum_dtype(lr.dtype))
            lr = 0.0
        elif streams.is_capturing(device):
            warnings.warn(
                f"the CUDA graph will keep lr={float(lr)} for good: give lr as a tensor on "
                f"{device}, which a scheduler can then change",
                stacklevel=4,
            )
        options = (
            *(
                get("weight_decay", 0.0),
                float(lr),
                get("beta" if self._rule == "ftrl" else "eps", 0.0),
            ),
            *get("betas", (0.0, 0.0)),
            *(get("initial_accumulator_value", 0.0), get("l1", 0.0), get("l2", 0.0)),
        )
        skip = None if skip is None else skip.to(device)
        rule = Rule(self._rule, any(self.state_names.values()), options, lr_tensor, skip)
        state = self._state_of(shards, tables)
        return part.engine.pending.total.plan_update(tables, state, part.engine.noise, rule)
