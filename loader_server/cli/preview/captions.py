"""What is written beside the pictures."""

from collections.abc import Sequence

import numpy as np

from loader_server.cli.preview.fetch import Moment
from loader_server.cli.preview.parts import Parts
from loader_server.cli.preview.sheet import class_name


def title(name: str, moment: Moment) -> str:
    words = [f"seed {moment.seed}, epoch {moment.epoch}, step {moment.step}, batch size {moment.batch_size}"]
    if moment.world_size > 1:
        words.append(
            f"{'all ranks' if moment.rank is None else f'rank {moment.rank}'} of {moment.world_size}"
        )
    if not moment.shuffle:
        words.append("not shuffled")
    return f"{name}: {', '.join(words)}"


def label(parts: Parts, classes: Sequence[str]) -> str:
    if parts.mask is not None:
        return "mask: " + ", ".join(class_name(int(each), classes) for each in np.unique(parts.mask).tolist())
    if parts.boxes is not None:
        return f"{len(parts.boxes)} box{'es' * (len(parts.boxes) != 1)}"
    target = parts.target
    if isinstance(target, int):
        return class_name(target, classes)
    if isinstance(target, list) and len(target) == len(classes) and set(target) <= {0, 1}:
        return ", ".join(name for name, present in zip(classes, target, strict=True) if present)
    return "" if target is None else " ".join(str(target)[:200].split())
