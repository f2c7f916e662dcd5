"""What `prepare` runs in the workers. What the store already holds is kept, so a run can be continued."""

from typing import Literal

from loader_server.pipeline.decoder import Decoder, tile_record
from loader_server.pipeline.pipeline import Pipeline
from loader_server.pipeline.results import Failure
from loader_server.sources.files import FileSource
from loader_server.sources.shards.source import ShardSource

Outcome = Literal["added", "kept", "declined"]


def store_access(dataset: Pipeline) -> Literal["none", "read-only", "writable"]:
    """A dataset that decodes its own images has no tile store."""
    store = dataset.decoder.store
    return "none" if store is None else "writable" if store.writable else "read-only"


def store_sample(dataset: Pipeline, index: int) -> Outcome | Failure | OSError:
    return dataset.retries(_store, index, dataset.decoder)


def _store(index: int, decoder: Decoder) -> Outcome | OSError:
    """A write error is returned: if raised, it would be blamed on the sample."""
    source, store = decoder.source, decoder.store
    assert store and isinstance(source, FileSource | ShardSource)
    version = source.file_version(index)
    if (known := store.get(index, version)) is not None:
        return "kept" if known else "declined"
    record = tile_record(decoder.open(source.read_bytes(index)))
    try:
        store.put(index, version, record)
    except OSError as error:
        return error
    if store.get(index, version) is None:
        raise TimeoutError("another process holds the tile store's lock")
    return "added" if record else "declined"
