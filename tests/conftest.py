import contextlib
import gc
import os
import random
import signal
import sys
import tempfile
import uuid

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, settings

import loader_server
from loader_protocol.addresses import private_folder
from tests.kit import AUGMENT, NORMALIZE, folder_dataset, make_folder

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
torch.set_num_threads(1)  # Other tests run at the same time, and torch's threads spin while they wait.
# A shell's background job ignores Ctrl-C, and every process that a test starts would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_configure(config):
    # pytest-randomly shuffles the tests. It would also give each run other seeds, after the fixtures have run.
    config.option.randomly_reset_seed = False


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    os.environ["LOADER_SERVER_CACHE_GROUP"] = uuid.uuid4().hex  # No test finds the pixels of another.
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("there is no GPU")


@pytest.fixture(scope="session", autouse=True)
def private_folders():
    """Keeps sockets and keys away from the user's own. The path is short, as a socket's must be."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOADER_SERVER_SOCKET_DIR", folder)
        private_folder()
        patch.setenv("XDG_CONFIG_HOME", os.path.join(folder, "config"))
        for name in ("LOADER_SERVER_KEY_FILE", "LOADER_SERVER_CACHE_DIR", "RANK", "WORLD_SIZE"):
            patch.delenv(name, raising=False)
        yield


@pytest.fixture(autouse=True)
def isolated(tmp_path_factory):
    """Each test finds the global generators in the same state, and can import no module that another wrote.

    Opening a config puts its folder on `sys.path`, which every server that starts later would inherit.
    """
    random.seed(0), np.random.seed(0), torch.default_generator.manual_seed(0)
    path, modules, temporary = set(sys.path), set(sys.modules), str(tmp_path_factory.getbasetemp())
    yield
    # Reading the dict keeps a lazy module from importing more.
    new = {name: getattr(sys.modules[name], "__dict__", {}) for name in sys.modules.keys() - modules}
    for name, contents in new.items():
        if temporary in str(contents.get("__spec__")):
            del sys.modules[name]
    sys.path[:] = [entry for entry in sys.path if entry in path or not entry.startswith(temporary)]


@pytest.fixture(autouse=True)
def without_dataloaders(private_folders):
    """`install` and the DataLoaders' memory cache would otherwise last as long as the process."""
    stock = torch.utils.data.DataLoader._get_iterator
    yield
    torch.utils.data.DataLoader._get_iterator = stock
    if keeper := sys.modules.get("loader_server.dataloader.keeper"):
        keeper._keepers.clear()
        if any(private_folder().glob("dl-*")):  # A caught exception's traceback holds an iterator.
            gc.collect()


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """100 small JPEGs of mixed sizes in 3 classes. Do not change them."""
    return make_folder(tmp_path_factory.mktemp("photos"), 100)


@pytest.fixture(scope="session")
def server(private_folders, photos):
    """A server to share, for tests that do it no harm."""
    datasets = {
        "train": folder_dataset(photos),
        "float": folder_dataset(photos, [*AUGMENT, NORMALIZE]),
        "val": folder_dataset(photos, [{"Resize": {"size": 40}}, {"CenterCrop": {"size": 32}}]),
        "ragged": folder_dataset(photos, []),
        "sized": folder_dataset(photos, [{"RandomResizedCrop": {"param": "size"}}], params={"size": 32}),
    }
    with loader_server.start({"workers": 2, "datasets": datasets}) as running:
        yield running


@pytest.fixture
def patient(monkeypatch):
    """In this process the disk cache is waited for, however busy the machine is."""
    monkeypatch.setattr("loader_server.cache.disk.pacing._MOST_CREDIT", 30)
    monkeypatch.setattr("loader_server.cache.disk.pacing._FILE_WAIT", 30)


@pytest.fixture
def serve():
    """`serve(config)` starts a server that ends with the test."""
    with contextlib.ExitStack() as stack:
        yield lambda config, **options: stack.enter_context(loader_server.start(config, **options))
