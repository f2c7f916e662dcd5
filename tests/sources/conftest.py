import io
import os
import tarfile
import uuid
from textwrap import dedent

import numpy as np
import pytest
from PIL import Image

from loader_server.config.reader import read_config
from loader_server.pipeline.registry import DatasetRegistry
from tests.kit import encoded


@pytest.fixture(scope="session")
def png():
    """`png(n)` is a file whose pixels are all n."""
    return lambda value: encoded(Image.fromarray(np.full((4, 4, 3), value, np.uint8)), "PNG")


@pytest.fixture(scope="module")
def dummy_aws():
    """Keeps the machine's credentials, metadata service and proxies out of the tests."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            patch.delenv(name)
        settings = {
            "ACCESS_KEY_ID": "test", "SECRET_ACCESS_KEY": "test", "DEFAULT_REGION": "us-east-1",
            "EC2_METADATA_DISABLED": "true", "CONFIG_FILE": os.devnull, "SHARED_CREDENTIALS_FILE": os.devnull,
        }  # fmt: skip
        for name, value in settings.items():
            patch.setenv(f"AWS_{name}", value)
        patch.setenv("no_proxy", "127.0.0.1")
        yield


@pytest.fixture
def files(tmp_path):
    """Writes files below the test's folder. Each holds its own name."""

    def write(*names):
        for name in names:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(name)

    return write


@pytest.fixture
def opened(tmp_path, monkeypatch):
    """Opens the source of the first dataset, with paths that start at the test's folder."""
    monkeypatch.chdir(tmp_path)

    def open_first(cache=None, **sources):
        datasets = {name: {"source": source} for name, source in sources.items()}
        registry = DatasetRegistry(read_config({"cache": {"dir": cache}, "datasets": datasets}))
        return registry.dataset(next(iter(sources))).source

    return open_first


@pytest.fixture(scope="session")
def tar_bytes():
    def pack(members, mode="w"):
        file = io.BytesIO()
        with tarfile.open(fileobj=file, mode=mode) as tar:
            for name, data in members:
                member = tarfile.TarInfo(name)
                member.size = len(data)
                tar.addfile(member, io.BytesIO(data))
        return file.getvalue()

    return pack


@pytest.fixture
def module(tmp_path, monkeypatch):
    """Writes a module with a fresh name, and gives the `source:` that calls its `build`."""
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)

    def write(text, **kwargs):
        name = f"data_{uuid.uuid4().hex}"
        (tmp_path / f"{name}.py").write_text("import random, numpy as np, torch\n" + dedent(text))
        return {"type": "python", "factory": f"{name}:build", "kwargs": kwargs}

    return write
