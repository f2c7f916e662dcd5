"""What `prepare` runs in the workers. What the cache already holds is kept, so a run can be continued."""

from collections import Counter

import numpy as np

from loader_server.pipeline.flatten import Stacked
from loader_server.pipeline.keys import Keys
from loader_server.pipeline.pipeline import Pipeline
from loader_server.pipeline.results import Failure
from loader_server.workers.executor import BLOCK


def fill(dataset: Pipeline, index: int, began: float) -> tuple[Counter[str], Failure | OSError | None]:
    """The images that were "kept", "added" and "refused" since the last answer, and what went wrong."""
    assert dataset.cache and dataset.cache.disk
    disk, counts = dataset.cache.disk, dataset.decoder.counts
    disk.writer.displaces_before = began
    samples = dataset.compute(Keys(0, 0, np.array([index]), np.array([index])), downloading=True).samples
    assert not isinstance(samples, Stacked)  # That takes a memory cache.
    [sample] = samples
    outcomes = Counter(kept=counts.disk_hits)
    counts.hits = counts.disk_hits = 0
    if (index + 1) % BLOCK == 0 or index + 1 == dataset.source.size:  # It may be this worker's last.
        disk.writer.flush()
        outcomes += disk.writer.outcomes
        disk.writer.outcomes.clear()
    return outcomes, disk.usage.error or (sample if isinstance(sample, Failure) else None)
