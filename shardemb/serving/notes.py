"""What an export or a delta says of itself, in its metadata. docs/serving.md has the format."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import NamedTuple

import torch
import xxhash

from shardemb.checkpoint.safetensors_file import DTYPE_NAMES, Header, bytes_of, read_header
from shardemb.checkpoint.url import Location
from shardemb.table.storage import Form

# An export of version 1 has only "format" and "quantize".
VERSIONS = {"export": 2, "delta": 1}
_DIGITS = 32


class Notes(NamedTuple):
    tables: dict[str, str]  # the name of each table's state, by its key
    quantize: str | None
    base: str | None = None  # of a delta: the `state` that it applies to
    # The file's size must be known before these are, so they start with their final lengths.
    dense: str = "0" * _DIGITS  # the digest of all that is not a table
    checksum: str = "0" * _DIGITS

    @property
    def state(self) -> str:
        """Equal for files and copies that give the same results."""
        return f"{_digest([sorted(self.tables.items()), self.quantize])}-{self.dense}"

    def metadata(self) -> dict[str, str]:
        kind = "export" if self.base is None else "delta"
        fields = {
            "format": "pt",
            "quantize": self.quantize,
            "shardemb": f"{kind} {VERSIONS[kind]}",
            "state": self.state,
            "base": self.base,
            "tables": json.dumps(self.tables),
            "checksum": self.checksum,
        }
        return {name: value for name, value in fields.items() if value is not None}

    def checksum_with(self, digests: Mapping[str, str]) -> str:
        """Of these notes and all tensors."""
        return _digest([self.state, self.base, combined(digests)])


def notes_in(path: Location, header: Header) -> Notes:
    fields = header.metadata
    if "shardemb" not in fields:
        raise ValueError(
            f"{path} doesn't say which state it has, so it is no delta, and can be the base of "
            "none. It is another program's file, or an export of shardemb 0.1."
        )
    try:
        kind, version = fields["shardemb"].split()
        if not (is_newer := int(version) > VERSIONS[kind]):
            tables, dense = dict(json.loads(fields["tables"])), fields["state"].split("-")[1]
            base = fields["base"] if kind == "delta" else None
            notes = Notes(tables, fields.get("quantize"), base, dense, fields["checksum"])
            if notes.state != fields["state"]:
                raise ValueError("its state doesn't follow from its tables")
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged: its metadata is wrong ({error!r})") from None
    if is_newer:
        raise ValueError(
            f"{path} has the format {kind} {version}, but this release reads up to version "
            f"{VERSIONS[kind]}: upgrade shardemb"
        )
    return notes


def read_notes(path: Location) -> tuple[Notes, Header]:
    header = read_header(path)
    return notes_in(path, header), header


def labelled(form: Form, digest: str) -> str:
    """A tensor's digest, from that of its bytes."""
    return f"{DTYPE_NAMES.get(form.dtype)} {list(form.shape)} {digest}"


def digest_of(tensor: torch.Tensor) -> str:
    return labelled(Form(tensor.dtype, tensor.shape), xxhash.xxh3_128_hexdigest(bytes_of(tensor)))


def combined(digests: Mapping[str, str]) -> str:
    return _digest(sorted(digests.items()))


def _digest(value: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value).encode())
