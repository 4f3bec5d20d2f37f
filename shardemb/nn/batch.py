"""The forms in which ids can be given."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeGuard

import torch

from shardemb.lookup.route import Selection
from shardemb.lookup.sources import BOTH, FIXED, LENGTHS, STARTS, WEIGHTED, Sources


@dataclass
class Batch:
    """Ragged ids for several features, key-major: all B bags of the first key, then the next's.

    Args:
        keys: The features' names, in any order.
        ids: `[N]`, int32 or int64: the ids of all bags, one after another.
        lengths: `[len(keys) * B]`: each bag's number of ids.
        weights: `[N]`, floating point: a factor for each id's row. They need sum pooling.

    A batch is checked when it is looked up, and a fault then raises on every rank.

    Example:
        # Two samples: the users 7 and 9, with the tags [1, 2] and none.
        Batch(["user", "tags"], torch.tensor([7, 9, 1, 2]), torch.tensor([1, 1, 2, 0]))
    """

    keys: Sequence[str]
    ids: torch.Tensor
    lengths: torch.Tensor
    weights: torch.Tensor | None = None

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> Batch:
        return self._map(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> Batch:
        return self._map(torch.Tensor.pin_memory)

    def _only_bags(self, choose: Callable[[torch.Tensor], torch.Tensor]) -> Batch:
        """For `split_batch`: of each key, the bags whose numbers `choose` keeps."""
        count, total = len(self.lengths), int(self.lengths.sum())
        if not self.keys or count % len(self.keys) or (self.lengths < 0).any():
            raise ValueError(f"{count} lengths can't be the bags of {len(self.keys)} keys")
        if any(len(values) != total for values in (self.ids, self.weights) if values is not None):
            raise ValueError(f"the lengths add up to {total}, but not the ids or the weights")
        lengths = self.lengths.reshape(len(self.keys), count // len(self.keys))
        kept = torch.zeros_like(lengths, dtype=torch.bool)
        kept[:, choose(torch.arange(lengths.shape[1], device=lengths.device))] = True
        mine = kept.flatten().repeat_interleave(self.lengths)
        weights = None if self.weights is None else self.weights[mine]
        return Batch(self.keys, self.ids[mine], lengths[kept], weights)

    def _map(self, move: Callable[[torch.Tensor], torch.Tensor]) -> Batch:
        weights = None if self.weights is None else move(self.weights)
        return Batch(self.keys, move(self.ids), move(self.lengths), weights)


def sources_of(selection: Selection, batch: Any) -> Sources:
    """The engine checks the tensors; this only takes the containers apart."""
    if isinstance(batch, Batch):
        return _shared(selection, keys_of(batch), batch.ids, batch.lengths, batch.weights)
    if isinstance(batch, (dict, Mapping)):
        sources, nested = Sources([], []), {}
        for name, entry in zip(selection.names, selection.entries(batch), strict=True):
            if is_jagged(entry) and entry.dim() > 2 and name in selection.outputs.unpooled:
                entry = entry.contiguous()
                entry, nested[name] = entry.values(), entry.offsets()
            if not isinstance(entry, (tuple, list)):
                add_source(sources, name, entry)
            elif len(entry) in (2, 3):
                add_source(sources, name, *entry)
            else:
                forms = "ids, (ids, offsets) or (ids, offsets, weights)"
                raise TypeError(f"feature {name!r} must be {forms}, not {len(entry)} values")
        return Sources(sources.tensors, sources.forms, nested=nested) if nested else sources
    keys = keys_of(batch)
    sources = _shared(selection, keys, batch.values(), batch.lengths(), batch.weights_or_none())
    if not (hasattr(batch, "variable_stride_per_key") and batch.variable_stride_per_key()):
        return sources
    inverse = batch.inverse_indices_or_none()
    if inverse is not None:
        inverse = _inverse_by_name(selection, list(inverse[0]), inverse[1])
    return Sources(*sources[:4], list(batch.stride_per_key()) * selection.copies, inverse)


def keys_of(batch: Any) -> list[str]:
    if isinstance(batch, Batch):
        if isinstance(batch.keys, str):
            raise TypeError(f"a Batch's keys must be a list of names, not {batch.keys!r}")
        return list(batch.keys)
    if isinstance(batch, Mapping) or hasattr(batch, "weights_or_none"):  # as TorchRec's has
        return list(batch.keys())
    kinds = "a shardemb.Batch, a dict or a KeyedJaggedTensor"
    remedy = ". If it holds one, pass that part, or name it in prefetch's key="
    raise TypeError(f"a batch must be {kinds}, not {type(batch).__name__}{remedy}")


def add_source(
    sources: Sources, name: str, ids: Any, offsets: Any = None, weights: Any = None
) -> None:
    form = FIXED if offsets is None else STARTS
    if is_jagged(ids):
        if offsets is not None:
            raise ValueError(f"feature {name!r}: a nested tensor has its own offsets")
        if weights is not None and not (is_jagged(weights) and weights.shape == ids.shape):
            raise ValueError(
                f"feature {name!r}: weights must be nested with the offsets of the ids"
            )
        ids = ids.contiguous()
        weights = None if weights is None else weights.contiguous().values()
        form, ids, offsets = BOTH, ids.values(), ids.offsets()
    tensors = sources.tensors
    tensors.append(ids)
    if offsets is not None:
        tensors.append(offsets)
    if weights is not None:
        tensors.append(weights)
    sources.forms.append(form if weights is None else form + WEIGHTED)


def is_jagged(value: Any) -> TypeGuard[Any]:
    return isinstance(value, torch.Tensor) and value.layout is torch.jagged


def nested_like(model: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """`values`, which has a line for each of a contiguous jagged tensor's, with its offsets."""
    return torch.nested.nested_tensor_from_jagged(values, model.offsets().to(values.device))  # type: ignore[attr-defined]


def _shared(selection: Selection, keys: list[str], ids: Any, lengths: Any, weights: Any) -> Sources:
    places = selection.places_among(keys)
    tensors = [ids, lengths] if weights is None else [ids, lengths, weights]
    if (copies := selection.copies) > 1:  # what is no list of values is left to the checks
        tensors = [torch.cat([t] * copies) if _is_list(t) else t for t in tensors]
    form = LENGTHS if weights is None else LENGTHS + WEIGHTED
    return Sources(tensors, [form], places, len(keys) * copies)


def _is_list(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout is torch.strided and value.dim() == 1


def _inverse_by_name(
    selection: Selection, keys: list[str], bags: torch.Tensor
) -> dict[str, torch.Tensor]:
    """TorchRec's batches hold each distinct bag once, and say which bag each sample takes."""
    if bags.dim() != 2 or bags.shape[0] != len(keys):
        raise ValueError(f"the inverse indices of {len(keys)} keys have shape {tuple(bags.shape)}")
    places = {key: place for place, key in enumerate(keys)}
    pooled = [feature for feature in selection.features if feature.spec.pooling]
    if missing := [feature.key for feature in pooled if feature.key not in places]:
        raise KeyError(f"the inverse indices lack features {', '.join(map(repr, missing))}")
    return {feature.name: bags[places[feature.key]] for feature in pooled}
