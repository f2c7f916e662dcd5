"""What the chaos run and the soak share: tiny photos, a server to start and restart, and forked trainers."""

import contextlib
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from PIL import Image

from loader_protocol.addresses import LOCAL, local_socket
from loader_protocol.report import Report
from loader_server.errors import ServerError
from loader_server.server.probe import ask_report

T = TypeVar("T")

PHOTOS = 200
PATIENCE = 120.0


class Rig:
    def __init__(self, folder: Path, settings: dict[str, Any]) -> None:
        self.folder = folder
        random = np.random.default_rng(0)
        for number in range(PHOTOS):
            path = folder / "photos" / str(number % 4) / f"{number}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(random.integers(0, 256, (48, 56, 3), np.uint8)).save(path)
        source = {"type": "image_folder", "root": "photos"}
        # Batches of the small size travel as copies, and those of the large one straight from the slabs.
        datasets: dict[str, Any] = {
            name: {
                "source": source,
                "transforms": [{"RandomResizedCrop": {"size": size}}, "RandomHorizontalFlip"],
            }
            for name, size in (("small", 16), ("large", 96))
        }
        (folder / "missing.csv").write_text(
            "path\nphotos/0/0.jpg\n" + "".join(f"{n}.jpg\n" for n in range(999))
        )
        datasets["missing"] = {"source": {"type": "manifest", "path": "missing.csv"}, "on_error": "replace"}
        self.config = folder / "data.yaml"
        self.config.write_text(json.dumps({**settings, "datasets": datasets}))
        self.address = f"{LOCAL}{local_socket(self.config, folder)}"
        self.children: list[BaseProcess] = []
        self.start_server()

    def start_server(self) -> None:
        with (self.folder / "server.log").open("a") as log:
            self.server = subprocess.Popen(
                [sys.executable, "-m", "loader_server", "--config", self.config],
                stdout=log,
                stderr=log,
                env={**os.environ, "LOADER_SERVER_SOCKET_DIR": str(self.folder)},
            )

    def report(self) -> Report:
        """The server's report, once it is ready and has workers."""

        def ready() -> Report | None:
            if self.server.poll() is not None:
                raise RuntimeError(
                    f"The server has ended:\n{(self.folder / 'server.log').read_text()[-2000:]}"
                )
            with contextlib.suppress(ServerError):
                report = ask_report(self.address)
                return report if report.ready and report.loaders else None
            return None

        return wait_for(ready, "the server")

    def fork(self, target: Callable[..., None], *arguments: object) -> BaseProcess:
        """Forking saves each trainer the seconds that importing torch takes."""
        child = multiprocessing.get_context("fork").Process(target=target, args=arguments, daemon=True)
        child.start()
        self.children = [*(other for other in self.children if other.is_alive()), child]
        return child

    def close(self) -> None:
        for child in self.children:
            child.kill()
            child.join()
        self.server.terminate()
        self.server.send_signal(signal.SIGCONT)
        self.server.wait()


@contextlib.contextmanager
def open_rig(**settings: Any) -> Iterator[Rig]:
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as folder,  # A socket's path must be short.
        contextlib.closing(Rig(Path(folder), settings)) as rig,
    ):
        yield rig


def wait_for(condition: Callable[[], T | None], what: str) -> T:
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {PATIENCE:g} s for {what}.")
        time.sleep(0.03)
    return result
