"""Two frameworks would silently train on the wrong samples, and tell a dataset nothing that it could act on.

So the dataset looks at who is calling it. Neither framework is imported. tests/frameworks pins both cases.
"""

import inspect
import traceback
from typing import Any

from loader_client.errors import LoaderError


def refuse_accelerate_loader() -> None:
    """A prepared DataLoader shards again what is already sharded, and reads ahead of any checkpoint."""
    if _caller("accelerate.data_loader") is not None:
        raise LoaderError(
            "A RemoteDataset is inside a DataLoader that Accelerate has prepared, which would cut up its batches "
            "and drop most of them. It already gives each rank its own batches: iterate over it directly. For "
            "the Hugging Face Trainer, use loader_client.huggingface.RemoteTrainerMixin."
        )


def restore_lightning_state() -> None:
    """Have Lightning hand over the loader states of the checkpoint that it resumes from, if it has not.

    It forgets to once `estimated_stepping_batches` has been read, as for OneCycleLR, and the epoch would then
    start again from its first sample. Lightning has no public hook for this that works unaided.
    """
    loop = _caller("lightning.pytorch.loops.fit_loop", "pytorch_lightning.loops.fit_loop")
    if hasattr(loop, "_combined_loader_states_to_load") and hasattr(loop, "_load_combined_loader_states"):
        loop._load_combined_loader_states()  # It does nothing if no state is waiting.
    elif loop is not None and loop.trainer.ckpt_path:
        raise LoaderError(
            f"Cannot resume from {loop.trainer.ckpt_path}: this release of Lightning restores loaders in an "
            "unknown way, so samples might repeat. Install Lightning 2.6, or upgrade loader-server."
        )


def _caller(*modules: str) -> Any:
    """The nearest object of these modules that has a method on the call stack, or None."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_globals.get("__name__") in modules and "self" in frame.f_code.co_varnames:
            return frame.f_locals["self"]
    return None
