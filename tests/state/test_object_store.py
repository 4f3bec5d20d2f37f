"""Checkpoints, exports and deltas in a bucket."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import traceback
import uuid
from pathlib import Path
from unittest import mock

import pytest
import torch
from bucket import KEY, SECRET, configured, server  # noqa: F401
from workers import on_ranks

import shardemb
from shardemb.__main__ import main
from shardemb.checkpoint import chunks
from shardemb.checkpoint.url import Url


@pytest.fixture
def options(server):  # noqa: F811
    return server.options


@pytest.fixture
def store(server):  # noqa: F811
    with configured(server.options):
        yield server


@pytest.fixture
def url():
    return f"s3://bucket/{uuid.uuid4().hex} größe"


def filled(value, rows=6):
    return shardemb.Embedding.from_pretrained(torch.full((rows, 64), float(value)))


def loaded(url, rows=6):
    extra = shardemb.load(url, model := filled(0, rows))
    assert model.full_weight().unique().tolist() == [extra["value"]]
    return extra["value"]


def save(url, value, rows=6):
    shardemb.save(url, filled(value, rows), extra={"value": value})


@on_ranks(2, kernels=["cpu", "cuda"])
def test_every_call_takes_a_url(on, options, url, tmp_path):
    def built(sharding, offload=None):
        specs = [shardemb.Table("a", 50, 8, offload=offload), shardemb.KeyedTable("b", 8)]
        tables = shardemb.EmbeddingCollection(specs, sharding, seed=0, device=on.device)
        return tables, shardemb.optim.SparseAdam(tables.parameters(), 0.1)

    def train(tables, optimizer):
        ids = torch.arange(on.rank, 50, 7, device=on.device)
        tables({"a": ids, "b": -ids}).values.sin().sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    with configured(options):
        first, second = built("row", tmp_path), built("column")
        with pytest.raises(FileNotFoundError, match="s3://bucket/"):
            shardemb.load(url, *first)
        shardemb.save(url, *first)
        train(*first)
        shardemb.async_save(url, *first, extra={"day": 1}).result()
        shardemb.export(f"{url}/1", first[0])
        plain = shardemb.unshard(first[0])
        assert shardemb.load(url, *second) == {"day": 1}
        shardemb.track_changes(second[0])
        for run in (first, second):
            train(*run)
        shardemb.export(f"{url}/2", second[0], since=f"{url}/1")
        shardemb.apply_delta(plain, f"{url}/2")
    torch.testing.assert_close(plain.state_dict(), shardemb.unshard(first[0]).state_dict())


@pytest.mark.slow
def test_a_bucket_holds_one_save_which_is_a_checkpoint_on_a_disk_too(store, url, tmp_path, capsys):
    rows = 300_000  # several parts of an upload
    for value in (1, 2):
        save(url, value, rows)
    assert loaded(url, rows) == 2
    assert len(store.store.glob(f"{url}/shardemb-*/*.distcp")) == 1
    assert main(["inspect", url, "--verify"]) == 0 and "300,000 rows" in capsys.readouterr().out
    store.store.get(url, str(tmp_path / "copy"), recursive=True)
    assert loaded(tmp_path / "copy", rows) == 2
    for file in filter(os.path.isfile, (tmp_path / "copy").rglob("*")):
        assert KEY.encode() not in (data := file.read_bytes()) and SECRET.encode() not in data


KILLED = """
import os, sys, torch, shardemb
from shardemb.checkpoint import folder
model = shardemb.Embedding.from_pretrained(torch.full((300_000, 64), 2.0))
import s3fs
upload = s3fs.S3File._upload_chunk
s3fs.S3File._upload_chunk = lambda *a, **k: (upload(*a, **k), os.kill(os.getpid(), 9))
shardemb.save(sys.argv[1], model, extra={"value": 2})
"""


@pytest.mark.slow
def test_a_save_that_is_killed_leaves_the_one_before(store, url):
    save(url, 1, 300_000)
    environment = os.environ | {"FSSPEC_S3": json.dumps(store.options)}
    killed = subprocess.run([sys.executable, "-c", KILLED, url], env=environment)
    assert killed.returncode == -signal.SIGKILL
    assert loaded(url, 300_000) == 1
    save(url, 3)
    assert loaded(url) == 3


@contextlib.contextmanager
def stopping(store, owner, name):
    """The server goes away when that function is called, and is back after the block."""
    function = getattr(owner, name)

    def stop_and_call(*arguments, **options):
        store.stop()
        return function(*arguments, **options)

    with mock.patch.object(owner, name, stop_and_call), mock.patch("s3fs.S3FileSystem.retries", 1):
        try:
            yield
        finally:
            store.stop()
            store.start()


@pytest.mark.parametrize("in_background", [False, True])
@pytest.mark.parametrize("at", [(chunks, "write"), (Url, "write_bytes")], ids=["data", "index"])
def test_a_server_that_stops_midway_keeps_the_save_before(store, url, at, in_background):
    save(url, 1)
    with stopping(store, *at), pytest.raises(OSError, match="can't save to s3://bucket/"):
        shardemb.async_save(url, filled(2)).result() if in_background else save(url, 2)
    assert loaded(url) == 1


def test_a_server_that_stops_fails_a_load_or_an_export_and_changes_nothing(store, url):
    save(url, 1)
    shardemb.export(f"{url}/model", model := filled(5))
    before = store.store.cat(f"{url}/model")
    with stopping(store, chunks.Reader, "read_header"), pytest.raises(OSError, match="failed at"):
        shardemb.load(url, model)
    with stopping(store, Url, "open"), pytest.raises(OSError, match="can't export to"):
        shardemb.export(f"{url}/model", filled(6))
    assert model.full_weight().unique().tolist() == [5]
    assert store.store.cat(f"{url}/model") == before


def test_a_reader_beside_a_save_gets_an_error_and_no_mixture(store, url):
    save(url, 1)
    model, read_header = filled(0), chunks.Reader.read_header

    def read_and_replace(reader):
        header = read_header(reader)
        save(url, 2)
        return header

    replaced = mock.patch.object(chunks.Reader, "read_header", read_and_replace)
    with replaced, pytest.raises((OSError, ValueError)) as raised:
        shardemb.load(url, model)
    assert not isinstance(raised.value, FileNotFoundError), "a job would start afresh"
    assert model.full_weight().unique().tolist() == [0]


def test_no_message_has_a_credential(store, url):
    wrong = store.options | {"secret": "a-wrong-secret"}
    inline = f"s3://a-user:{SECRET}@bucket/run"
    for options, path in ((wrong, url), (store.options, "s3://no-bucket/a"), (wrong, inline)):
        for call in (shardemb.save, shardemb.load, shardemb.export):
            with configured(options), pytest.raises(OSError, match="s3://.*bucket") as raised:
                call(path, filled(1))
            text = "".join(traceback.format_exception(raised.value))
            assert not [word for word in (KEY, SECRET, "a-wrong-secret", "a-user") if word in text]


def test_a_file_and_a_checkpoint_never_share_a_url(store, url):
    save(f"{url}/run", 1)
    shardemb.export(f"{url}/model", filled(1))
    with pytest.raises(IsADirectoryError, match="it is a folder"):
        shardemb.export(f"{url}/run", filled(2))
    with pytest.raises(FileExistsError, match="it is a file"):
        save(f"{url}/model", 2)
    assert loaded(f"{url}/run") == 1


def test_urls_that_would_lead_elsewhere_are_refused(store, url):
    for call in (shardemb.save, shardemb.load, shardemb.export):
        with pytest.raises(ValueError, match="give it as a string"):
            call(Path(url), filled(1))
        for cache in ("blockcache", "filecache", "simplecache"):
            with pytest.raises(ValueError, match="a cache would give earlier files"):
                call(f"{cache}::{url}", filled(1))


def test_a_store_whose_package_is_missing_names_it():
    with pytest.raises(ImportError, match="gcsfs"):
        shardemb.save("gs://bucket/run", filled(1))
    with pytest.raises(ValueError, match="nowhere"):
        shardemb.load("nowhere://bucket/run", filled(1))


def test_other_file_systems(tmp_path):
    for url in (f"memory://{tmp_path}", f"file://{tmp_path}"):
        for value in (1, 2):
            save(url, value)
        assert loaded(url) == 2
    assert loaded(tmp_path) == 2
