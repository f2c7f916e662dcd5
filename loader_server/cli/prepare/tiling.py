"""What `prepare` runs in the workers. What the store already holds is kept, so a run can be continued."""

from typing import Literal

from loader_server.pipeline.images import ImagePipeline
from loader_server.pipeline.reading import tile_record
from loader_server.pipeline.registry import Dataset
from loader_server.pipeline.results import Failure

Outcome = Literal["added", "kept", "declined"]


def store_access(dataset: Dataset) -> Literal["none", "read-only", "writable"]:
    """A dataset that decodes its own images has no tile store."""
    maker = dataset.makers[""]
    if not isinstance(maker, ImagePipeline) or maker.reader.store is None:
        return "none"
    return "writable" if maker.reader.store.writable else "read-only"


def store_sample(dataset: Dataset, index: int) -> Outcome | Failure | OSError:
    maker = dataset.makers[""]
    assert isinstance(maker, ImagePipeline)
    return maker.attempt(_store, index, maker)


def _store(index: int, maker: ImagePipeline) -> Outcome | OSError:
    """A write error is returned: if raised, it would be blamed on the sample."""
    reader = maker.reader
    assert reader.store
    file_version = reader.source.file_version(index)
    if (known := reader.store.get(index, file_version)) is not None:
        return "kept" if known else "declined"
    record = tile_record(reader.from_source(index))
    try:
        reader.store.put(index, file_version, record)
    except OSError as error:
        return error
    if reader.store.get(index, file_version) is None:
        raise TimeoutError("another process holds the tile store's lock")
    return "added" if record else "declined"
