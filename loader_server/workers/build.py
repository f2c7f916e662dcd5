"""Builds the datasets of a config and, after the fork server was lost, builds them again as they were."""

import pickle

from loader_server.cache.memory import MemoryCache
from loader_server.errors import ServerError
from loader_server.pipeline.registry import DatasetRegistry
from loader_server.pipeline.results import DatasetSummary
from loader_server.runtime.inputs.records import Inputs, file_version
from loader_server.workers.messages import Build, Built

_Record = dict[str, tuple[DatasetSummary, Inputs]]


def build_all(build: Build, memory: MemoryCache | None) -> tuple[DatasetRegistry, Built]:
    config, names, earlier = build
    if not earlier:
        registry = DatasetRegistry(config, memory)
        summaries = {name: registry.dataset(name).summary for name in names}
        record = {name: (summaries[name], registry.inputs(name)) for name in names}
        return registry, Built(summaries, pickle.dumps(record), {})
    before: _Record = pickle.loads(earlier)
    registry = DatasetRegistry(config, memory, {name: inputs for name, (_, inputs) in before.items()})
    lost = {
        name: f"{name}: the server lost the process that held this dataset, and cannot build it as it was: "
        f"{obstacle}. Undo that, or start a new run; then restart the server."
        for name, (summary, inputs) in before.items()
        if (obstacle := _rebuild(registry, summary, inputs))
    }
    return registry, Built({name: summary for name, (summary, _) in before.items()}, b"", lost)


def _rebuild(registry: DatasetRegistry, summary: DatasetSummary, inputs: Inputs) -> str:
    """Why the dataset cannot be built as it was, or "" if it has been. A transient error is raised."""
    changed = sorted(inputs.changed_files(), key=lambda record: record.content is not None)
    blame = f"{changed[0].path} has changed" if changed else ""
    if changed and changed[0].content is None:
        return blame
    try:
        info = registry.dataset(summary.info.name).summary.info
    except ServerError as error:
        if not changed and not _changed_folder(inputs):
            raise
        return blame or str(error).rstrip(".")
    if (info.size, info.fingerprint) == (summary.info.size, summary.info.fingerprint):
        return ""
    other = f"it had {summary.info.size:,} samples, and now has {info.size:,} or other labels"
    return blame or _changed_folder(inputs) or other


def _changed_folder(inputs: Inputs) -> str:
    changed = (each.folder for each in inputs.listings.values() if file_version(each.folder) != each.version)
    return next((f"the files in {folder} have changed" for folder in changed), "")
