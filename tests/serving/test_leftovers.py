"""A copy keeps nothing of the sharded model, and an export leaves nothing beside its file."""

import collections
import dataclasses
import errno
import functools
import os
import signal
import subprocess
import sys
import threading
import types
import weakref

import pytest
import torch
from torch import nn

import shardemb
from shardemb.checkpoint.safetensors_file import replacing


@dataclasses.dataclass(slots=True)
class Holder:
    held: object

    def __call__(self, ids):
        return self.held(ids)


def behind(held, get):
    return lambda ids: get(held)(ids)


def recursive(words):
    def call(ids, depth=2):
        return call(ids, depth - 1) if depth else words(ids)

    return call


def trainer_of(words):
    optimizer = shardemb.optim.SGD(words.parameters(), lr=0.1)
    return types.SimpleNamespace(model=words, optimizer=optimizer, lock=threading.Lock())


def with_attribute(words):
    def call(ids):
        return call.words(ids)

    call.words = words
    return call


def forward(self, ids, words):
    return words(ids)


FORWARDS = {
    "deep": lambda words: functools.reduce(lambda f, _: behind([f], min), range(9), words),
    "recursive": recursive,
    "slots": lambda words: behind(Holder(words), lambda holder: holder.held),
    "trainer": lambda words: behind(trainer_of(words), lambda trainer: trainer.model),
    "set": lambda words: behind({words}, min),
    "ordered": lambda words: behind(collections.OrderedDict(a=words), lambda held: held["a"]),
    "weak": lambda words: behind(weakref.ref(words), lambda ref: ref()),
    "wrapped": lambda words: behind([torch.compile(words, backend="eager")], min),
    "outer module": lambda words: behind([nn.Sequential(words)], min),
    "attribute": with_attribute,
    "method": lambda words: words.forward,
    "own method": lambda words: types.MethodType(lambda _, ids: words(ids), words),
    "method of another": lambda words: types.MethodType(lambda _, ids: words(ids), Holder(0)),
    "in an object": lambda words: Holder(behind([words], min)),
    "keyword": lambda words: behind([functools.partial(forward, None, words=words)], min),
    "view": lambda words: behind(words.weight[:, :], lambda rows: rows.__getitem__),
    "data": lambda words: behind(words.weight.data, lambda rows: rows.__getitem__),
    "view in an object": lambda words: Holder(behind(words.weight.T, lambda t: t.T.__getitem__)),
}


@pytest.mark.parametrize("way", FORWARDS)
def test_a_function_reaches_the_copy_however_it_held_the_model(way):
    model, ids = nn.Sequential(shardemb.Embedding(5, 2)), torch.arange(3)
    model.forward = FORWARDS[way](model[0])
    expected, plain = model(ids).detach().clone(), shardemb.unshard(model)
    nn.init.zeros_(model[0].weight)
    assert expected.all() and not model(ids).any()
    torch.testing.assert_close(plain(ids), expected)


def test_a_hook_shares_with_its_caller_what_is_not_the_models():
    model, log = nn.Sequential(shardemb.Embedding(5, 2)), []
    model.register_forward_hook(lambda *_: log.append(model))
    plain = shardemb.unshard(model)
    plain(torch.arange(3))
    assert log == [plain]


KILLED = """
import os, signal, sys, shardemb
from shardemb.checkpoint import folder
folder.sync = lambda path: os.kill(os.getpid(), signal.SIGKILL)
shardemb.export(sys.argv[1], shardemb.Embedding(4, 2))
"""


def test_a_killed_export_leaves_nothing(tmp_path):
    try:
        os.close(os.open(tmp_path, os.O_TMPFILE | os.O_WRONLY))
    except (AttributeError, OSError):
        pytest.skip("this file system has no files without a name")
    (path := tmp_path / "model").write_bytes(b"old")
    assert subprocess.run([sys.executable, "-c", KILLED, path]).returncode == -signal.SIGKILL
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"old"


def test_where_files_need_a_name_the_next_export_removes_an_abandoned_one(tmp_path, monkeypatch):
    def without_unnamed_files(path, flags, *rest, real=os.open):
        if flags & os.O_TMPFILE == os.O_TMPFILE:
            raise OSError(errno.EOPNOTSUPP, "Operation not supported")
        return real(path, flags, *rest)

    monkeypatch.setattr(os, "open", without_unnamed_files)
    path, other = tmp_path / "model[1]", tmp_path / "model[1].mine.partial"
    abandoned = tmp_path / "model[1].0123abcd.partial"
    other.touch()
    with replacing(path) as live:
        live.write(b"live")
        abandoned.touch()
        shardemb.export(path, shardemb.Embedding(4, 2))
        assert not abandoned.exists() and len(list(tmp_path.iterdir())) == 3
    assert path.read_bytes() == b"live" and set(tmp_path.iterdir()) == {path, other}
