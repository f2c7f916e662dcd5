"""Builds all datasets of a config and, after the template was lost, builds them again as they were."""

import pickle

from loader_server.cache.memory import Memory
from loader_server.config.model import Config
from loader_server.errors import ServerError
from loader_server.inputs.records import Inputs, file_version
from loader_server.pipeline.library import Library
from loader_server.pool.orders import Built, Offer

_Record = dict[str, tuple[Offer, Inputs]]


def build_all(config: Config, memory: Memory | None, earlier: bytes) -> tuple[Library, Built]:
    if not earlier:
        library = Library(config, memory)
        record = {
            name: (library.dataset(name).offer, library.inputs(name)) for name in config.settings.datasets
        }
        return library, Built({name: offer for name, (offer, _) in record.items()}, pickle.dumps(record), {})
    before: _Record = pickle.loads(earlier)
    library = Library(config, memory, {name: inputs for name, (_, inputs) in before.items()})
    lost = {
        name: f"{name}: the server lost the process that held this dataset, and cannot build it as it was: "
        f"{obstacle}. Undo that, or start a new run; then restart the server."
        for name, (offer, inputs) in before.items()
        if (obstacle := _rebuild(library, offer, inputs))
    }
    return library, Built({name: offer for name, (offer, _) in before.items()}, b"", lost)


def _rebuild(library: Library, offer: Offer, inputs: Inputs) -> str:
    """What stands in the way for good, if anything does. An error that may pass is raised."""
    changed = sorted(inputs.changed_files(), key=lambda record: record.content is not None)
    blame = f"{changed[0].path} has changed" if changed else ""
    if changed and changed[0].content is None:
        return blame
    try:
        info = library.dataset(offer.info.name).offer.info
    except ServerError as error:
        if not changed and not _changed_folder(inputs):
            raise
        return blame or str(error).rstrip(".")
    if (info.size, info.fingerprint) == (offer.info.size, offer.info.fingerprint):
        return ""
    other = f"it had {offer.info.size:,} samples, and now has {info.size:,} or other labels"
    return blame or _changed_folder(inputs) or other


def _changed_folder(inputs: Inputs) -> str:
    changed = (each.folder for each in inputs.listings.values() if file_version(each.folder) != each.version)
    return next((f"the files in {folder} have changed" for folder in changed), "")
