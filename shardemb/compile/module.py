"""A module's calls under `torch.compile`: what each will return, and how to make it at run time."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from shardemb.compile.ops import Bridge, TracedCall
from shardemb.gradient.anchor import Reach, reach_of
from shardemb.lookup.calls import TABLE_CALLS, Call, TableCall, autocast_dtype
from shardemb.lookup.forward import Lookup
from shardemb.lookup.fused_call import CompiledCall
from shardemb.lookup.outputs import Outputs
from shardemb.lookup.prefetch import Prefetched
from shardemb.lookup.request import Request
from shardemb.lookup.route import Route, Selection
from shardemb.lookup.sources import Sources
from shardemb.runtime import guards, postponing, tracing
from shardemb.runtime.order import Tensors
from shardemb.table.storage import Form


class _Unchecked(Selection):
    """Tracing needs only shapes. The running graph raises for wrong keys, on all ranks."""

    def places_among(self, keys: Sequence[str]) -> list[int]:
        places = {key: place for place, key in enumerate(keys)}
        return [places.get(key, 0) for key in self.keys]

    def entries(self, batch: Mapping[str, Any]) -> list[Any]:
        return [batch[key if key in batch else next(iter(batch))] for key in self.keys]


class TracedModule(Bridge):
    """All that traced code reads of a module. None of it depends on the layout."""

    anchor: torch.Tensor  # of all the engine's tables

    def __init__(self, module: Any) -> None:
        super().__init__()
        self._module = weakref.ref(module)
        self._has_run = False
        self._selected: dict[tuple[str, ...], str] = {}
        self._anchored: dict[Reach, str] = {None: "anchor"}
        self.forget_anchors()

    def forget_anchors(self) -> None:
        self._is_prepared = False
        for attribute in self._anchored.values():
            setattr(self, attribute, None)

    def refresh(self) -> None:
        """Follow the module's tables, which are new or have changed.

        Compiled code that finds no anchor is compiled again, so a module gets its anchor at once,
        and can share the code of its like. But an anchor keeps the CUDA stream on which it was
        made, which a graph capture can't use. So static shapes wait until they are traced, and so
        do fused modules, whose anchor would be made again for each one.
        """
        module: Any = self._module()
        self.forget_anchors()
        if self._has_run or not (module._static or module._fusion):
            self._prepare()

    @tracing.run_while_tracing
    def _prepare(self) -> bool:
        module: Any = self._module()
        guards.refuse_export()
        if not self._is_prepared:
            module._engine.lent_to.append(weakref.WeakMethod(self.forget_anchors))
            features = module._features()
            self.whole = _Unchecked(features, None)
            for names, attribute in self._selected.items():
                setattr(self, attribute, _Unchecked(features, names))
            self._tables = [Form(t.local.dtype, (t.rows, t.dim)) for t in module._engine.tables]
            self._output_dtypes = [table.output_dtype for table in module._engine.tables]
            for reach, attribute in self._anchored.items():
                setattr(self, attribute, module._engine.anchor(reach))
            self._is_prepared = True
        return True

    @tracing.run_while_tracing
    def _attribute_for(self, names: tuple[str, ...]) -> str:
        """Each selection is an attribute, since a trace reads a dict's keys only once."""
        if names not in self._selected:
            selection = _Unchecked(self.whole.features, names)
            self._selected[names] = f"selection_{len(self._selected)}"
            setattr(self, self._selected[names], selection)
        return self._selected[names]

    @tracing.run_while_tracing
    def _anchor_attribute(self, of: int | tuple[str, ...] | None) -> str:
        """For a call on one table, or on some features, or on all."""
        module: Any = self._module()
        features = self.whole.features
        if isinstance(of, int):
            tables = [of]
        else:
            tables = [feature.table for feature in features if of is None or feature.is_among(of)]
        reach = reach_of(tables, len(self._tables))
        if reach not in self._anchored:
            self._anchored[reach] = "_".join(["anchor", *map(str, reach or ())])
            setattr(self, self._anchored[reach], module._engine.anchor(reach))
        return self._anchored[reach]

    def _anchor(self, of: int | tuple[str, ...] | None) -> torch.Tensor:
        return getattr(self, self._anchor_attribute(of))

    def _selection(self, names: tuple[str, ...] | None) -> Selection:
        self._prepare()
        return self.whole if names is None else getattr(self, self._attribute_for(names))

    def look_up(
        self,
        names: tuple[str, ...] | None,
        parse: Callable[[Selection, Any], Sources],
        batch: Any,
        keys: Sequence[str],
    ) -> tuple[Outputs, TracedCall, Sources]:
        selection = self._selection(names)
        sources = parse(selection, batch)
        joined = selection.outputs.can_join(sources)
        outputs = selection.outputs if joined else selection.separate_outputs
        inverse = sources.inverse or {}
        tensors = [*sources.tensors, *inverse.values()]
        about = sources.forms, sources.keys, None if sources.inverse is None else list(inverse)
        trained = [tensor.requires_grad for tensor in tensors]
        constants = torch.is_grad_enabled(), names, keys, trained, *about
        forms = list(map(Form, outputs.dtypes, outputs.shapes(sources)))
        call = self.start(
            "make_lookup", constants, tensors, sources.key_bags,
            anchor=self._anchor(names), inputs=sources.weights(), outputs=forms,
        )  # fmt: skip
        return outputs, call, sources

    def make_lookup(self, tensors: Tensors, key_bags: list[int], *constants: Any) -> Call:
        module, (grad_enabled, names, *about) = self._running(), constants
        with torch.set_grad_enabled(grad_enabled):
            batch = tensors, key_bags, *about
            return self._lookup(
                Request(module._routes(), names, _sources, batch, 0, module.training)
            )

    def look_up_fused(self, sources: Sources) -> torch.Tensor:
        """Its rows are waited for just before the first op that is no view or cast of them."""
        outputs, constants = self._selection(None).outputs, (torch.is_grad_enabled(), sources.forms)
        forms = list(map(Form, outputs.dtypes, outputs.shapes(sources)))
        (rows,) = self.start(
            "make_fused",
            constants,
            sources.tensors,
            (),
            anchor=self.anchor,
            inputs=[],
            outputs=forms,
        ).wait()
        postponing.postpone_last_op(rows)
        return rows

    def make_fused(self, tensors: Tensors, _: Any, grad_enabled: bool, forms: list[int]) -> Call:
        module, sources = self._running(), Sources(list(tensors), list(forms))
        return CompiledCall(module._engine, module._table, module._specs[0], sources, grad_enabled)

    def look_up_prefetched(
        self, batch: Prefetched, names: tuple[str, ...] | None
    ) -> tuple[Outputs, TracedCall]:
        selection = self._selection(batch.features)
        outputs = selection.separate_outputs if batch.separate else selection.outputs
        forms = list(map(Form, outputs.dtypes, batch.shapes))
        return outputs, self.start(
            "make_prefetched", (names,), [batch.handle], (),
            anchor=self._anchor(batch.features), inputs=batch.weights, outputs=forms,
        )  # fmt: skip

    def make_prefetched(self, handles: Tensors, _: Any, names: tuple[str, ...] | None) -> Call:
        module, sent = self._running(), tracing.value_of(handles[0])
        return self._lookup(sent.request_for(module._routes(), names, module.training))

    def call_table(self, method: str, number: int, arguments: dict[str, Any]) -> Tensors:
        # Importing it takes a second, which the compiler has spent already.
        from torch.fx.experimental.symbolic_shapes import guard_scalar

        self._prepare()
        anchor, table = self._anchor(number), self._tables[number]
        autocast = self._output_dtypes[number] or autocast_dtype(anchor.device, table.dtype)
        outputs, inputs = TABLE_CALLS[method].signature(table, autocast, **arguments)
        tensors = {name: v for name, v in arguments.items() if isinstance(v, torch.Tensor)}
        numbers = {name: v for name, v in arguments.items() if type(v) is int}
        others = [
            (name, guard_scalar(value) if isinstance(value, float) else value)
            for name, value in arguments.items()
            if name not in tensors and name not in numbers
        ]
        trained = [(name, tensor.requires_grad) for name, tensor in tensors.items()]
        constants = method, number, autocast, trained, list(numbers), others
        with torch.set_grad_enabled(inputs is not None and torch.is_grad_enabled()):
            return self.start(
                "make_table_call", constants, list(tensors.values()), list(numbers.values()),
                anchor=anchor, inputs=inputs or [], outputs=outputs,
            ).wait()  # fmt: skip

    def make_table_call(self, tensors: Tensors, numbers: list[int], *constants: Any) -> Call:
        method, number, autocast, trained, names, others = constants
        arguments = dict([*zip(names, numbers, strict=True), *others])
        for (name, requires_grad), tensor in zip(trained, tensors, strict=True):
            arguments[name] = tensor.detach().requires_grad_(requires_grad)
        module = self._running()
        module._routes()
        return TableCall.make(method, module._engine, number, autocast, arguments)

    def _running(self) -> Any:
        """The module, while a graph runs."""
        self._has_run = True
        return self._module()

    def _lookup(self, request: Request) -> Lookup:
        lookup = Lookup(self._running()._engine, request)
        lookup.zeros_mean_unused = request.route.is_mapped
        return lookup


def _sources(route: Route, given: tuple[Any, ...]) -> Sources:
    """At run time, what `look_up` took apart."""
    tensors, key_bags, keys, trained, forms, key_count, expanded = given
    places = route.places_among(keys)
    tensors = [
        t.detach().requires_grad_() if on else t for t, on in zip(tensors, trained, strict=True)
    ]
    own = len(tensors) - len(expanded or ())
    inverse = None if expanded is None else dict(zip(expanded, tensors[own:], strict=True))
    return Sources(tensors[:own], forms, places if key_count else (), key_count, key_bags, inverse)
