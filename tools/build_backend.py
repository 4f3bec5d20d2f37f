"""setuptools' build backend, asking for torch only where none is installed: it is 3 GB."""

import importlib.util
import sysconfig
from pathlib import Path

from setuptools import build_meta
from setuptools.build_meta import *  # noqa: F403


def find_torch() -> Path | None:
    """Torch's folder, without importing it. Any release will do: the extension's ABI is stable."""
    spec = importlib.util.find_spec("torch")
    folders = [Path(spec.origin).parent] if spec and spec.origin else []
    # These see the user's environment from inside pip's isolated one.
    folders += [Path(sysconfig.get_path("platlib", scheme)) / "torch" for scheme in _SCHEMES]
    return next((f for f in folders if (f / "include/torch/csrc/stable/c/shim.h").exists()), None)


_SCHEMES = (sysconfig.get_default_scheme(), sysconfig.get_preferred_scheme("user"))


def get_requires_for_build_wheel(config_settings: dict[str, str] | None = None) -> list[str]:
    needed = build_meta.get_requires_for_build_wheel(config_settings)
    return needed if find_torch() else [*needed, "torch>=2.10"]


get_requires_for_build_editable = get_requires_for_build_wheel
