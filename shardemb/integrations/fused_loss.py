"""A causal language model's loss through `cross_entropy`, so that its logits are never made.

The model's own forward runs. Its output layer notes the hidden states, and returns a few numbers in
the place of logits. Its `loss_function` is ours, so whatever the model adds to that loss stays.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from transformers.loss.loss_utils import ForCausalLMLoss

from shardemb.integrations.common import output_layer
from shardemb.nn.table_view import readers_of
from shardemb.runtime import private, wrappers
from shardemb.table.sharded_table import table_of

# What the model makes of these logits shows its scale, its soft cap, and whatever else it does.
# A loss would not, since the logits of a model that is not yet trained are all small.
_PROBE = 2.0**-30, 2.0**60, -4096.0, -64.0, -8.0, -0.5, 0.0, 1.0, 16.0, 256.0


def refusal(model: nn.Module, reason: str) -> ValueError:
    return ValueError(f"fused_loss can't give the loss of {type(model).__name__}: {reason}")


def language_model(model: nn.Module) -> Any:
    """Inside any wrappers, and inside peft's."""
    inner: Any = wrappers.inside(model)
    return inner.get_base_model() if hasattr(inner, "get_base_model") else inner


def head_of(model: Any) -> Any:
    """Raises ValueError unless the model has a plain output layer, and the usual causal loss."""
    model = language_model(model)
    head = output_layer(model)
    if head is None:
        raise refusal(model, "it has no output embeddings")
    if type(head).forward is not nn.Linear.forward or "forward" in vars(head):
        raise refusal(model, f"its output layer is a {type(head).__name__} with its own forward")
    if private.has_forward_hooks(head):
        raise refusal(model, "its output layer has a forward hook, which would get no logits")
    if model.loss_function is not ForCausalLMLoss:
        raise refusal(model, "its loss_function is not the causal one of transformers")
    return head


class FusedLoss:
    """Making one is collective, and raises ValueError if the model's own loss would be another."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self.head = language_model(model), head_of(model)
        if (table := table_of(self.head.weight)) is None:
            raise refusal(self.model, "its output layer shares an embedding that is not sharded")
        self._readers, self._scale, self._cap = readers_of(table), 1.0, None
        self._hidden: list[torch.Tensor] = []
        self._probe: torch.Tensor | None = None
        self._is_measured = False
        self.last: torch.Tensor | None = None  # the latest loss, before the model added to it
        modes = {module: module.training for module in self.model.modules()}
        try:
            with torch.no_grad(), torch.random.fork_rng(devices=[]):
                self._compare(self.model.eval())
        finally:
            for module, mode in modes.items():
                module.training = mode

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Within it, a forward with labels gives that loss, and logits that mean nothing."""
        vars(self.head)["forward"], self.model.loss_function = self._note, self._loss
        try:
            yield
        finally:
            del vars(self.head)["forward"], self.model._loss_function
            self._hidden = []

    def check_training(self, step: Callable[[], torch.Tensor]) -> torch.Tensor:
        """Collective. Make the first `step`, since a model may do more with its logits in training.

        The last of the known logits is then NaN, which shows in a loss that uses them.
        """
        self._probe = torch.tensor([*_PROBE, math.nan], device=self._readers.table.local.device)
        try:
            loss = step()
        except _Unlike as error:
            raise refusal(self.model, f"in training {error}") from None
        finally:
            self._probe = None

        def check() -> None:
            if loss.isnan() and self.last is not None and not self.last.isnan():
                raise refusal(self.model, "in training it reads its logits, or adds a loss of NaN")

        self._readers.table.group.together(check)
        return loss

    def _compare(self, model: Any) -> None:
        table = self._readers.table
        ids = (3 + torch.arange(12, device=table.local.device)[None] * 5 % 11) % table.rows
        batch = {"input_ids": ids, "labels": ids.masked_fill(ids % 4 == 0, -100)}
        try:
            expected = model(**batch).loss
        except Exception as error:
            raise refusal(model, f"it fails on input_ids and labels alone ({error})") from error
        self._probe = torch.tensor(_PROBE, device=ids.device)
        try:
            with self.installed():
                found = model(**batch).loss
        except _Unlike as error:
            raise refusal(model, str(error)) from None
        except (IndexError, RuntimeError, ValueError) as error:
            raise refusal(model, f"it reads its logits itself ({error})") from error
        self._probe = None
        if self.last is None:
            raise refusal(model, "it doesn't compute its loss with its loss_function")
        is_rounded = table.rows_dtype().itemsize == 2 or hasattr(model, "_original_forward")
        if not math.isclose(found, expected, rel_tol=2e-2 if is_rounded else 1e-4):
            raise refusal(
                model, f"on a small batch its own is {expected:.6g}, and ours {found:.6g}"
            )

    def _note(self, hidden: torch.Tensor) -> torch.Tensor:
        self._hidden = [*self._hidden, hidden]
        if self._probe is None:
            return hidden.new_full((*hidden.shape[:-1], len(_PROBE) + 1), math.nan)
        return self._probe.expand(*hidden.shape[:-1], -1).clone()

    @private.not_compiled
    def _measure(self, logits: torch.Tensor, count: int) -> None:
        if len(self._hidden) != 1 or logits.shape != (*self._hidden[0].shape[:-1], count):
            raise _Unlike("its logits are not those of one call of its output layer")
        found = logits.detach().reshape(-1, count)[:, : len(_PROBE)].double().cpu()
        if not self._is_measured:
            small, large = found[0, :2].tolist()
            self._scale, self._is_measured = small / _PROBE[0], True
            self._cap = large if 0 < large < 0.5 * self._scale * _PROBE[1] else None
        scaled = torch.tensor(_PROBE, dtype=torch.float64) * self._scale
        expected = scaled if self._cap is None else self._cap * (scaled / self._cap).tanh()
        if not torch.allclose(found, expected, rtol=1e-5, atol=0):
            raise _Unlike("it changes its logits by more than a scale and a soft cap")

    def _loss(
        self,
        logits: torch.Tensor,
        labels: torch.Tensor,
        vocab_size: int | None = None,
        num_items_in_batch: Any = None,
        ignore_index: int = -100,
        shift_labels: torch.Tensor | None = None,
        **_: Any,
    ) -> torch.Tensor:
        """It takes the arguments of transformers' `ForCausalLMLoss`."""
        if self._probe is not None:
            self._measure(logits, len(self._probe))
        (hidden,), self._hidden, bias = self._hidden, [], self.head.bias
        if shift_labels is None:
            shift_labels = F.pad(labels, (0, 1), value=ignore_index)[..., 1:]
        if self._scale != 1:
            hidden, bias = hidden * self._scale, None if bias is None else bias * self._scale
        # Under autocast the loss is float32, as transformers makes it for a model of 16 bits.
        is_short = hidden.dtype.itemsize == 2 and not torch.is_autocast_enabled(hidden.device.type)
        with (
            torch.autocast(hidden.device.type, hidden.dtype)
            if is_short
            else contextlib.nullcontext()
        ):
            (loss,) = self._readers.get()._call(
                "cross_entropy",
                self._readers.table.number,
                query=hidden.flatten(0, -2),
                target=shift_labels.flatten().to(hidden.device),
                bias=bias,
                ignore_index=ignore_index,
                softcap=self._cap,
                reduction="mean" if num_items_in_batch is None else "sum",
            )
        self.last = loss.detach()
        if num_items_in_batch is None:
            return loss
        return loss / torch.as_tensor(num_items_in_batch).to(loss.device)


class _Unlike(Exception):
    """The model's logits are not what `cross_entropy` can score."""
