"""One table in plain torch: quantized, keyed, or both. TorchScript compiles these classes."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardemb.keyed.contents import FIELDS, flattened, parsed, selected
from shardemb.layout.table import KeyedTable, Table, specs_by_feature
from shardemb.runtime import tracing
from shardemb.serving import packed, portable, read_only, readers
from shardemb.serving.quantize import quantized


class PlainTable(nn.Module):
    """It expands only the rows that are looked up. A keyed one reads unknown keys as zeros."""

    __constants__ = ("is_keyed", "is_direct", "bits")

    like: Tensor
    order: Tensor | None  # the sorted keys and their rows' places, unless `keys` is sorted
    features: list[str]
    modes: dict[str, str] = {}  # noqa: RUF012  # of the features that pool in a way of their own
    names: dict[str, str] = {}  # noqa: RUF012  # of those that other tables have too
    padding_idx: int | None
    max_norm: float | None

    def __init__(self, spec: Table, state: dict[str, Tensor], kind: str | None) -> None:
        """`state` has the weight, which is quantized as `kind` says, and any keys."""
        super().__init__()
        for name, values in state.items():
            if isinstance(values, nn.Parameter):
                self.register_parameter(name, values)
            else:
                self.register_buffer(name, values)
        modes = {name: own.pooling or "" for name, own in specs_by_feature(spec).items()}
        self.features, self.mode = list(modes), spec.pooling or ""
        self.modes = {name: mode for name, mode in modes.items() if mode != self.mode}
        self.embedding_dim = spec.dim
        self.padding_idx = spec.padding_key if isinstance(spec, KeyedTable) else spec.padding_idx
        self.max_norm = None if spec.max_norm is None else float(spec.max_norm)
        self.norm_type, self.bits = float(spec.norm_type), {"int8": 8, "int4": 4}.get(kind or "", 0)
        self.is_keyed = isinstance(spec, KeyedTable)
        self.is_direct = kind is None and spec.max_norm is None and not self.is_keyed
        # It has the dtype of the results, and follows a cast of the module.
        self.register_buffer("like", torch.empty(0, dtype=spec.dtype), persistent=False)

    def forward(
        self,
        ids: Tensor,
        offsets: Tensor | None = None,
        weights: Tensor | None = None,
        mode: str | None = None,
    ) -> Tensor:
        """As a collection takes one feature, whose pooling `mode` is the table's by default."""
        if not torch.jit.is_scripting() and portable.is_symbolic(ids):
            return portable.as_node(self, ids, offsets, weights, mode)
        mode = self.mode if mode is None else mode
        if mode == "":
            return self.embed(ids)
        if offsets is None and ids.dim() == 1:
            ids, weights = ids.unsqueeze(1), None if weights is None else weights.unsqueeze(1)
        return self.pool(ids, offsets, weights, mode, False)

    def embed(self, ids: Tensor) -> Tensor:
        _check_integers(ids)
        if self.is_direct:
            return F.embedding(ids, self._stored(), self.padding_idx)
        shape = list(ids.shape)
        shape.append(self.embedding_dim)
        return self._rows(ids.flatten()).to(self.like.dtype).reshape(shape)

    def pool(
        self, ids: Tensor, offsets: Tensor | None, weights: Tensor | None, mode: str, has_last: bool
    ) -> Tensor:
        _check_integers(ids)
        if ids.dim() != (2 if offsets is None else 1):
            raise ValueError("bags are 2-D ids, or 1-D ids with their offsets")
        if weights is not None and (mode != "sum" or weights.shape != ids.shape):
            raise ValueError("weights need sum pooling, and the shape of the ids")
        is_summed = mode != "max" and self.padding_idx is None and self.max_norm is None
        is_learned = weights is not None and weights.requires_grad
        if is_summed and not is_learned and not self.is_keyed and self._has_kernels(ids):
            bags = packed.pooled(self._stored(), self.bits, ids, offsets, weights, mode, has_last)
            return bags.to(self.like.dtype)
        if offsets is None:
            offsets, has_last = torch.arange(ids.shape[0], device=ids.device) * ids.shape[1], False
        ids, offsets, padding = ids.flatten().long(), offsets.long(), self.padding_idx
        is_for_onnx = portable.is_for_onnx()
        if self.is_direct and not is_for_onnx:
            return _pooled(ids, self._stored(), offsets, mode, weights, has_last, padding)
        # The bags take the rows that have been looked up. A padding index would fix their number.
        rows = self._rows(ids)
        places = torch.arange(ids.shape[0], device=ids.device)
        if padding is None and not is_for_onnx:
            return _pooled(places, rows, offsets, mode, weights, has_last, None).to(self.like.dtype)
        # Torch's translations to ONNX need this too, for a padding index or an empty bag.
        counted = (places >= 0 if padding is None else ids != padding)[:, None]
        counts = _pooled(places, counted.to(rows.dtype), offsets, "sum", None, has_last, None)
        rows = rows.masked_fill(~counted, float("-inf") if mode == "max" else 0.0)
        bags = _pooled(
            places, rows, offsets, "max" if mode == "max" else "sum", weights, has_last, None
        )
        bags = bags / counts.clamp(min=1) if mode == "mean" else bags.masked_fill(counts == 0, 0)
        return bags.to(self.like.dtype)

    def _stored(self) -> Tensor:
        return self.weight  # type: ignore[return-value]

    def _rows(self, ids: Tensor) -> Tensor:
        """In float32 or wider."""
        if self.is_keyed:
            return self._rows_by_key(ids.long(), self.keys)  # type: ignore[arg-type]
        rows, limit = self._expanded(self._stored().index_select(0, ids)), self.max_norm
        if limit is not None:
            norms = torch.linalg.vector_norm(rows, self.norm_type, [1], True)
            rows = torch.where(norms > limit, rows * (limit / (norms + 1e-7)), rows)
        return rows

    def _rows_by_key(self, ids: Tensor, keys: Tensor) -> Tensor:
        stored = self._stored()
        if keys.shape[0] == 0:
            return self._expanded(stored.new_zeros(ids.shape[0], stored.shape[1]))
        if not torch.jit.is_scripting() and not portable.is_recorded():
            self._note_order()
        order = self.order
        keys = keys if order is None else order[0].to(keys.device)
        slots = portable.search(keys, ids)
        places = slots if order is None else order[1].to(keys.device).index_select(0, slots)
        rows = self._expanded(stored.index_select(0, places))
        return portable.zero_rows_(rows, keys.index_select(0, slots) != ids)

    def _expanded(self, stored: Tensor) -> Tensor:
        if self.bits == 0:
            return stored.to(torch.promote_types(self.like.dtype, torch.float32))
        if self._has_kernels(stored):
            return packed.unpacked(stored, self.bits)
        return portable.unpacked(stored, self.bits, self.embedding_dim)

    def _has_kernels(self, tensor: Tensor) -> bool:
        """Torch's own for packed rows. On a GPU some return uninitialised memory."""
        return self.bits != 0 and portable.runs_on_cpu(tensor)

    def checked(self, state: dict[str, Any], prefix: str) -> dict[str, Tensor]:
        """This table's entries in `state`, as it would keep them. It changes nothing."""
        try:
            return self._entries(state, prefix)
        except (KeyError, TypeError, ValueError) as error:  # torch's callers expect its class
            raise RuntimeError(f"can't load the state: {error.args[0]}") from None

    def _entries(self, state: dict[str, Any], prefix: str) -> dict[str, Tensor]:
        key, own = prefix + "weight", self._stored()
        if not any(prefix + name in state for name in (FIELDS if self.is_keyed else ["weight"])):
            return {}
        rows = state.get(key)
        if not isinstance(rows, Tensor) or rows.is_meta or rows.layout != torch.strided:
            raise TypeError(f"the state needs {key!r}, as a dense tensor with values")
        form = f"int{self.bits} rows in uint8" if self.bits else "floats"
        if not (rows.dtype == own.dtype if self.bits else rows.is_floating_point()):
            raise TypeError(f"{key!r} must be {form}, not {rows.dtype}")
        if rows.shape != (shape := (*(rows if self.is_keyed else own).shape[:1], own.shape[1])):
            raise ValueError(f"{key!r} has shape {tuple(rows.shape)}, not {shape} of {form}")
        if self.bits:
            ends = portable.scales_and_offsets(rows, self.bits)
            if not ends.isfinite().all() or (ends[:, 0] < 0).any():
                raise ValueError(f"{key!r} has scales or offsets that are not those of {form}")
        elif own.dtype.itemsize == 2 and not isinstance(own, nn.Parameter):
            rows = quantized(rows.detach(), str(own.dtype).removeprefix("torch."), key)
        if not self.is_keyed:
            return {"weight": rows}
        # A checkpoint has the steps only in its header, and `parsed` knows no quantized rows.
        given = {prefix + "steps": torch.tensor(0)} | state | {key: torch.empty(()).expand(shape)}
        whole = parsed(given, prefix, shape[1], 0 if own.is_meta else int(self.get_buffer("seed")))
        parts = whole.stored | {"weight": rows.detach()}, whole.waiting
        stored, waiting = (selected(part, part["keys"].argsort()) for part in parts)
        steps = max([whole.steps, *(int(p["last_steps"].max()) for p in parts if len(p["keys"]))])
        return flattened(whole._replace(stored=stored, waiting=waiting, steps=steps))

    def _note_order(self) -> None:
        """`dcp.load` writes a checkpoint's unsorted keys straight into those of `state_dict()`."""
        keys = self.keys if self.is_keyed else None
        if type(keys) is Tensor and not keys.is_meta:
            stamp = id(keys), tracing.version_or_zero(keys)
            if stamp != vars(self).get("stamp") and torch.func.debug_unwrap(keys) is keys:
                self.order = None if (keys[1:] > keys[:-1]).all() else torch.stack(keys.sort())
                self.stamp = stamp

    # Each of torch's compilers and exporters calls one of these before it records a lookup.
    def named_modules(self, *arguments: Any, **options: Any) -> Any:
        self._note_order()
        return super().named_modules(*arguments, **options)

    def named_children(self) -> Any:
        self._note_order()
        return super().named_children()

    def __prepare_scriptable__(self) -> nn.Module:
        self._note_order()
        return self

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:  # type: ignore[override]
        for name, values in self.checked(state, prefix).items():
            state[prefix + name], own = values, getattr(self, name)
            if own.shape != values.shape:
                with torch.inference_mode(own.is_inference()):
                    own.data, own.grad = own.new_empty(values.shape), None
        super()._load_from_state_dict(state, prefix, *rest)
        self._note_order()


def _check_integers(ids: Tensor) -> None:
    if ids.dtype != torch.int64 and ids.dtype != torch.int32:
        raise TypeError("ids must be int64 or int32")


def _pooled(
    ids: Tensor,
    rows: Tensor,
    offsets: Tensor,
    mode: str,
    weights: Tensor | None,
    has_last: bool,
    padding: int | None,
) -> Tensor:
    return F.embedding_bag(
        ids,
        rows,
        offsets,
        mode=mode,
        per_sample_weights=None if weights is None else weights.flatten().to(rows.dtype),
        include_last_offset=has_last,
        padding_idx=padding,
    )


class _Quantized(PlainTable):
    """The model's own code may read `.weight`, so the stored rows have another name in here."""

    packed: Tensor

    def __init__(self, spec: Table, state: dict[str, Tensor], kind: str | None) -> None:
        super().__init__(spec, {"packed": state["weight"]}, kind)

    @property
    def weight(self) -> Tensor:
        """The whole table, expanded anew."""
        whole = self._expanded(self.packed).to(self.like.dtype)
        if not torch.jit.is_scripting() and portable.is_eager():
            return read_only.of(whole)
        return whole

    def _stored(self) -> Tensor:
        return self.packed

    def _save_to_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:  # type: ignore[override]
        super()._save_to_state_dict(state, prefix, *rest)
        state[prefix + "weight"] = state.pop(prefix + "packed")

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:  # type: ignore[override]
        *_, missing, unexpected, _ = rest
        if state.pop(prefix + "packed", None) is not None:
            unexpected.append(prefix + "packed")
        if entries := self.checked(state, prefix):
            state[prefix + "packed"] = entries["weight"]
            del state[prefix + "weight"]
        super()._load_from_state_dict(state, prefix, *rest)
        missing[:] = [prefix + "weight" if key == prefix + "packed" else key for key in missing]


class QuantizedEmbedding(_Quantized):
    """Takes the place of an `nn.Embedding`."""

    def forward(self, input: Tensor) -> Tensor:  # type: ignore[override]
        if not torch.jit.is_scripting() and portable.is_symbolic(input):
            return portable.as_node(self, input)
        if not torch.jit.is_scripting():
            if not input.is_nested:
                return readers.read(self.embed, input)
            rows = readers.read(self.embed, input.values())
            return torch.nested.nested_tensor_from_jagged(rows, input.offsets())  # type: ignore[attr-defined]
        return self.embed(input)


class QuantizedEmbeddingBag(_Quantized):
    """Takes the place of an `nn.EmbeddingBag`."""

    include_last_offset: bool

    def forward(  # type: ignore[override]
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        if not torch.jit.is_scripting() and portable.is_symbolic(input):
            return portable.as_node(self, input, offsets, per_sample_weights)
        if not torch.jit.is_scripting() and input.is_nested:
            weights = None if per_sample_weights is None else per_sample_weights.values()
            bags = input.values(), input.offsets(), weights  # type: ignore[attr-defined]
            return readers.read(self.pool, *bags, self.mode, True)
        has_last = self.include_last_offset
        if not torch.jit.is_scripting():
            return readers.read(self.pool, input, offsets, per_sample_weights, self.mode, has_last)
        return self.pool(input, offsets, per_sample_weights, self.mode, has_last)
