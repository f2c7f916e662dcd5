"""Keeps the disk tier within its bounds while a server runs, whether or not anything is being added."""

import contextlib
import threading
import time
from pathlib import Path

from loader_server.cache.disk.folder import Folder
from loader_server.cache.disk.space import Setting
from loader_server.config.model import CacheConfig
from loader_server.runtime.logs import log

_SECONDS = 1.0


class Keeper:
    """It has a thread, since deleting a large file is slow."""

    def __init__(self, config: CacheConfig) -> None:
        self.used = self.limit = 0
        self._closed = threading.Event()
        if config.dir:
            folder = Folder(Path(config.dir))
            folder.remove_tile_store()
            if config.disk:
                try:
                    folder.create()
                except OSError as error:
                    log.warning("Cannot add to the disk cache in %s: %s.", folder.path, error.strerror)
                self._tidy(folder, config.disk, trimming=False)
                name, arguments = "loader-server-disk", (folder.path.parent, config.disk)
                threading.Thread(target=self._run, name=name, args=arguments, daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _run(self, cache_dir: Path, setting: Setting) -> None:
        while not self._closed.is_set():
            self._tidy(Folder(cache_dir), setting, trimming=True)
            self._closed.wait(_SECONDS)

    def _tidy(self, folder: Folder, setting: Setting, trimming: bool) -> None:
        """It changes no file while all is within the limit."""
        with contextlib.suppress(OSError):  # The workers report what keeps them from writing.
            ledger = folder.ledger()
            self.used, self.limit = ledger.used, folder.limit(setting, ledger.used)
            ledger.trim(self.limit, time.time())
            if trimming and ledger.used < self.used:
                with folder.locked(_SECONDS) as ledger:
                    ledger.trim(folder.limit(setting, ledger.used), time.time())
                self.used = ledger.used
