"""The kernels, as `torch.ops.shardemb.*`. docs/kernels.md describes each."""

import pkgutil
from collections.abc import Callable
from typing import Any

import torch

import shardemb
from shardemb.runtime.errors import with_torchs_error

if torch.__version__ < "2.10.0.dev":
    raise ImportError(f"shardemb needs torch 2.10 or newer, but {torch.__version__} is installed")

# After `pip install .`, Python finds a clone's sources first, but the extension is not among them.
shardemb.__path__ = pkgutil.extend_path(shardemb.__path__, "shardemb")
try:
    import shardemb._C
except ModuleNotFoundError as error:
    raise ImportError(
        "shardemb's extension has not been built: run `pip install .` in its source folder"
    ) from error


# The engine writes its backward by hand. Without this, torch would look through every argument of
# every call for a tensor that requires a gradient.
_library = torch.library.Library("shardemb", "IMPL")


def _op(name: str) -> Callable[..., Any]:
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    op = getattr(torch.ops.shardemb, name).default
    if not op._schema.returns:  # it writes into its arguments, so there are no shapes to infer
        torch.library.register_fake(op, lambda *args: None, lib=_library)
    return with_torchs_error(op._op)


initialize = _op("initialize")
stage = _op("stage")
pack_ids = _op("pack_ids")
serve = _op("serve")
fetch_ahead = _op("fetch_ahead")
ask_for_rows = _op("ask_for_rows")
assemble = _op("assemble")
pack_gradients = _op("pack_gradients")
serve_dots = _op("serve_dots")
assemble_dots = _op("assemble_dots")
list_gradients = _op("list_gradients")
list_looked_up = _op("list_looked_up")
list_ids = _op("list_ids")
list_replica_rows = _op("list_replica_rows")
sort_ahead = _op("sort_ahead")
sum_replicas = _op("sum_replicas")
list_rows = _op("list_rows")
count_rows = _op("count_rows")
coalesce = _op("coalesce")
row_norms = _op("row_norms")
renorm = _op("renorm")
add_rows = _op("add_rows")
update = _op("update")
copy_rows = _op("copy_rows")
sum_softmax = _op("sum_softmax")
softmax_gradient = _op("softmax_gradient")
select_best = _op("select_best")
count_better = _op("count_better")
find_slots = _op("find_slots")
touch_slots = _op("touch_slots")
place_keys = _op("place_keys")
find_in_map = _op("find_in_map")
insert_keys = _op("insert_keys")
initialize_keys = _op("initialize_keys")
list_new_keys = _op("list_new_keys")
