"""Saves a run's position with its model, and refuses to resume it under other settings."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from textfile import InputError
from torch import nn

import shardemb


@dataclass
class Checkpoint:
    """Without a `path` it does nothing. Both methods are collective."""

    path: Path | None
    model: nn.Module
    optimizers: Sequence[torch.optim.Optimizer]
    settings: dict[str, object]  # all that decides which samples come after a position

    def resume(self) -> int:
        """The saved position, or 0 for a new run."""
        if self.path is None:
            return 0
        try:
            saved = shardemb.load(self.path, self.model, self.optimizers) or {}
        except (OSError, KeyError, TypeError, ValueError) as error:
            if isinstance(error, FileNotFoundError):
                return 0
            raise InputError(f"can't resume from {self.path}: {error}") from None
        for name, value in self.settings.items():
            if saved.get(name) != value:
                raise InputError(
                    f"{self.path} was saved with {name} {saved.get(name)}, not {value}"
                )
        return saved["position"]

    def save(self, position: int) -> None:
        if self.path is None:
            return
        extra = {"position": position, **self.settings}
        try:
            shardemb.save(self.path, self.model, self.optimizers, extra=extra)
        except (OSError, ValueError) as error:
            raise InputError(error) from None
