"""The optimizers. Each updates only the rows that were looked up since `zero_grad()`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from shardemb.optim.fused import FusedOptimizer
from shardemb.tensor.sharded import ShardedTensor

ROWWISE_SUM = "rowwise_sum"


class ShardedSGD(FusedOptimizer):
    """`torch.optim.SGD` on sparse gradients, without momentum. It has no state for the rows.

    Args:
        params: Tables' Parameters, as `table_parameters` lists them, or param groups of those.
        lr: The learning rate. A captured CUDA graph follows a scalar tensor on the tables' device.
        weight_decay: λ. Once per step, λw is added to the gradient of each touched row.

    Raises:
        ValueError: If a Parameter is not a sharded table, or an option is out of range.

    Example:
        optimizer = shardemb.optim.SGD(shardemb.table_parameters(model), lr=0.05)
        optimizer.step()  # collective, after backward
    """

    _rule, state_names = "sgd", {}

    def __init__(
        self, params: Iterable[Any], lr: float | torch.Tensor = 1e-3, *, weight_decay: float = 0.0
    ) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay})


class _AnyAdagrad(FusedOptimizer):
    def __init__(
        self,
        params: Iterable[Any],
        lr: float | torch.Tensor = 1e-2,
        *,
        eps: float = 1e-10,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
    ) -> None:
        options = {"lr": lr, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, options | {"initial_accumulator_value": initial_accumulator_value})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """The kernel reads a sum of 0 as the initial value. The fill makes `state` show it too."""
        super().add_param_group(param_group)
        group = self.param_groups[-1]
        for parameter in group["params"] if group["initial_accumulator_value"] else ():
            for values in self.state.get(parameter, {}).values():
                if isinstance(values, ShardedTensor):
                    values.fill_(group["initial_accumulator_value"])


class ShardedAdagrad(_AnyAdagrad):
    """`torch.optim.Adagrad` on sparse gradients. Its state has the shape of each Parameter.

    Args:
        params: Tables' Parameters, as `table_parameters` lists them, or param groups of those.
        lr: The learning rate. A captured CUDA graph follows a scalar tensor on the tables' device.
        eps: Is added to the square root by which the gradient is divided.
        weight_decay: λ. Once per step, λw is added to the gradient of each touched row.
        initial_accumulator_value: What each sum of squares starts at.

    Raises:
        ValueError: If a Parameter is not a sharded table, or an option is out of range.

    Example:
        optimizer = shardemb.optim.Adagrad(shardemb.table_parameters(model), lr=0.05)
        optimizer.step()  # collective, after backward
    """

    _rule, state_names = "adagrad", {"sum": False}


class ShardedRowwiseAdagrad(_AnyAdagrad):
    """Adagrad whose state is one number per row.

    A step does `s += mean(g * g)` over the whole row, under any layout, and then
    `w -= lr * g / (sqrt(s) + eps)`.

    Args:
        params: Tables' Parameters, as `table_parameters` lists them, or param groups of those.
        lr: The learning rate. A captured CUDA graph follows a scalar tensor on the tables' device.
        eps: Is added to the square root by which the gradient is divided.
        weight_decay: λ. Once per step, λw is added to the gradient of each touched row.
        initial_accumulator_value: What each sum of squares starts at.

    Raises:
        ValueError: If a Parameter is not a sharded table, or an option is out of range.

    Example:
        optimizer = shardemb.optim.RowwiseAdagrad(shardemb.table_parameters(model), lr=0.05)
        optimizer.step()  # collective, after backward
    """

    _rule, state_names = "rowwise_adagrad", {ROWWISE_SUM: True}


class _AnyAdam(FusedOptimizer):
    def __init__(
        self,
        params: Iterable[Any],
        lr: float | torch.Tensor = 1e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(
            params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        )


class ShardedSparseAdam(_AnyAdam):
    """`torch.optim.SparseAdam`. Its two moments have the shape of each Parameter.

    Args:
        params: Tables' Parameters, as `table_parameters` lists them, or param groups of those.
        lr: The learning rate. A captured CUDA graph follows a scalar tensor on the tables' device.
        betas: The decay rates of the two moments, each at least 0 and below 1.
        eps: Is added to the square root by which the gradient is divided.
        weight_decay: λ. Once per step, λw is added to the gradient of each touched row.

    Raises:
        ValueError: If a Parameter is not a sharded table, or an option is out of range.

    Example:
        optimizer = shardemb.optim.SparseAdam(shardemb.table_parameters(model))
        optimizer.step()  # collective, after backward
    """

    _rule, state_names = "adam", {"exp_avg": False, "exp_avg_sq": False}


class ShardedRowwiseAdam(_AnyAdam):
    """`SparseAdam` with one second moment per row, which takes half the memory for state.

    That moment follows `mean(g * g)` over the whole row, under any layout.

    Args:
        params: Tables' Parameters, as `table_parameters` lists them, or param groups of those.
        lr: The learning rate. A captured CUDA graph follows a scalar tensor on the tables' device.
        betas: The decay rates of the two moments, each at least 0 and below 1.
        eps: Is added to the square root by which the gradient is divided.
        weight_decay: λ. Once per step, λw is added to the gradient of each touched row.

    Raises:
        ValueError: If a Parameter is not a sharded table, or an option is out of range.

    Example:
        optimizer = shardemb.optim.RowwiseAdam(shardemb.table_parameters(model))
        optimizer.step()  # collective, after backward
    """

    _rule, state_names = "rowwise_adam", {"rowwise_exp_avg_sq": True, "exp_avg": False}


class ShardedFTRL(FusedOptimizer):
    """FTRL-Proximal, whose `l1` sets small values to exactly 0. Its `z` and `n` are like the rows.

    A step does `z += g - (sqrt(n + g * g) - sqrt(n)) / lr * w` and `n += g * g`, and then sets
    `w = -sign(z) * max(abs(z) - l1, 0) / ((beta + sqrt(n)) / lr + l2)`.

    Args:
        params: Tables' Parameters, as `table_parameters` lists them, or param groups of those.
        lr: The learning rate. While it is 0, a step changes neither rows nor state.
        beta: Damps the first steps of each value.
        l1: The strength of the penalty `l1 * abs(w)`.
        l2: The strength of the penalty `l2 * w * w / 2`, so twice TensorFlow's for the same effect.

    Raises:
        ValueError: If a Parameter is not a sharded table, or an option is out of range.

    Example:
        optimizer = shardemb.optim.FTRL(shardemb.table_parameters(model), l1=1e-3)
        optimizer.step()  # collective, after backward
    """

    _rule, state_names = "ftrl", {"z": False, "n": False}

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | torch.Tensor = 0.05,
        *,
        beta: float = 1.0,
        l1: float = 0.0,
        l2: float = 0.0,
    ) -> None:
        super().__init__(params, {"lr": lr, "beta": beta, "l1": l1, "l2": l2})


# The public names, which released pickles hold too. The classes have others because some packages,
# such as pykeen, list every subclass of Optimizer by name, and raise if two have the same.
SGD = ShardedSGD
Adagrad = ShardedAdagrad
RowwiseAdagrad = ShardedRowwiseAdagrad
SparseAdam = ShardedSparseAdam
RowwiseAdam = ShardedRowwiseAdam
FTRL = ShardedFTRL
