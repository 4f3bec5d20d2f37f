"""A real S3 server, MinIO, on the loopback interface."""

import contextlib
import os
import shutil
import socket
import subprocess
import time
from unittest import mock

import fsspec
import pytest
from support import ROOT, require

KEY, SECRET = "the-access-key", "the-secret-key"


class Server:
    def __init__(self, folder):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self._folder, self._process = folder, None
        self.options = {
            "key": KEY,
            "secret": SECRET,
            "endpoint_url": f"http://127.0.0.1:{self.port}",
        }
        self.options["config_kwargs"] = {"retries": {"total_max_attempts": 1}}

    def start(self):
        program = shutil.which("minio", path=f"{ROOT}/build/minio/bin:{os.environ['PATH']}")
        require(not program and "minio is not installed: see docs/contributing.md")
        settings = {"ROOT_USER": KEY, "ROOT_PASSWORD": SECRET, "BROWSER": "off", "UPDATE": "off"}
        command = [program, "--certs-dir", self._folder / "certs", "server", "--quiet"]
        self._process = subprocess.Popen(
            [*command, "--address", f"127.0.0.1:{self.port}", self._folder / "data"],
            env=os.environ | {f"MINIO_{name}": value for name, value in settings.items()},
            stdout=subprocess.DEVNULL,
        )
        while True:
            assert self._process.poll() is None, "minio has ended"
            with contextlib.suppress(Exception):
                return self.store.mkdirs("bucket", exist_ok=True) or self.store.ls("bucket")
            time.sleep(0.1)

    def stop(self):
        self._process.kill()
        self._process.wait()

    @property
    def store(self):
        return fsspec.filesystem("s3", **self.options, skip_instance_cache=True)


def configured(options):
    """Through fsspec's own configuration, as a user would."""
    return mock.patch.dict(fsspec.config.conf, s3=options)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    (own := Server(tmp_path_factory.mktemp("minio"))).start()
    try:
        yield own
    finally:
        own.stop()
