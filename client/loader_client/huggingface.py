"""Lets the Hugging Face Trainer take a `RemoteDataset` as its training, evaluation or test set."""

import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

import torch
from accelerate.data_loader import DataLoaderStateMixin, skip_first_batches
from accelerate.state import GradientState
from accelerate.utils import compare_versions, recursively_apply

from loader_client.dataset import RemoteDataset
from loader_client.errors import LoaderError

if TYPE_CHECKING:
    _Trainer: Any
else:
    _Trainer = object

_STATE_FILE = "remote_dataset.json"

Inputs = dict[str, Any]


class RemoteTrainerMixin(_Trainer):  # type: ignore[misc]
    """List it first: `class MyTrainer(RemoteTrainerMixin, Trainer)`. Other datasets work as they did."""

    def to_inputs(self, batch: Any) -> Inputs:
        """The model's keyword arguments for a batch. Override it for other names or shapes."""
        if isinstance(batch, Mapping):
            self._set_signature_columns_if_needed()
            wanted = self._signature_columns if self.args.remove_unused_columns else batch
            return {name: value for name, value in batch.items() if name in wanted}
        parts = batch if isinstance(batch, list | tuple) else [batch]
        if len(parts) > 2:
            raise LoaderError(f"A batch has {len(parts)} parts. Override to_inputs(batch) to name them.")
        return dict(zip(("pixel_values", "labels"), parts, strict=False))

    def get_train_dataloader(self) -> Any:
        if not isinstance(self.train_dataset, RemoteDataset):
            return super().get_train_dataloader()
        if batch_size := self.train_dataset.batch_size:
            self.args.per_device_train_batch_size = self._train_batch_size = batch_size
        return _Batches(self.train_dataset, self.to_inputs)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        dataset = self.eval_dataset[dataset] if isinstance(dataset, str) else dataset
        if not isinstance(dataset, RemoteDataset):
            return super().get_eval_dataloader(eval_dataset)
        return self.get_test_dataloader(dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if not isinstance(test_dataset, RemoteDataset):
            return super().get_test_dataloader(test_dataset)
        self.args.per_device_eval_batch_size = test_dataset.batch_size or self.args.per_device_eval_batch_size
        return _Evaluation(test_dataset, self.to_inputs, self.accelerator)

    def evaluation_loop(self, dataloader: Any, *arguments: Any, **options: Any) -> Any:
        if isinstance(dataloader, _Evaluation):
            self.gather_function = dataloader.gather  # The Trainer puts its own back afterwards.
        return super().evaluation_loop(dataloader, *arguments, **options)

    def train(self, *arguments: Any, **options: Any) -> Any:
        if not isinstance(self.train_dataset, RemoteDataset):
            return super().train(*arguments, **options)
        # Before 5.25 the Trainer has no `get_resumed_dataloader`, and calls this function in its place.
        with patch("transformers.trainer.skip_first_batches", self._resume, create=True):
            return super().train(*arguments, **options)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if not isinstance(dataloader, _Batches):
            return super().get_resumed_dataloader(dataloader, num_batches)
        return self._resume(dataloader, num_batches)

    def _resume(self, dataloader: Any, num_batches: int) -> Any:
        """Go straight to the saved place, where the Trainer would fetch and discard batches."""
        if not isinstance(dataloader, _Batches):
            return skip_first_batches(dataloader, num_batches)
        path = Path(self._resumed_from, _STATE_FILE)
        afresh = "set ignore_data_skip=True to start the epoch afresh"
        if not path.exists():
            raise LoaderError(f"Cannot resume in mid-epoch without {path}. Restore it, or {afresh}.")
        saved = json.loads(path.read_bytes())
        if saved["step"] != dataloader.step:
            raise LoaderError(
                f"Cannot resume in mid-epoch: the Trainer counts steps, and a step was {saved['step']:,} samples "
                f"over all ranks and is now {dataloader.step:,}. Change batch_size to match, or {afresh}."
            )
        dataloader.source.load_state_dict(saved["state"])
        return dataloader

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        super()._save_optimizer_and_scheduler(output_dir)
        if isinstance(self.train_dataset, RemoteDataset) and self.args.should_save:
            saved = {"step": _step(self.train_dataset), "state": self.train_dataset.state_dict()}
            Path(output_dir, _STATE_FILE).write_text(json.dumps(saved))

    def _load_optimizer_and_scheduler(self, checkpoint: Any) -> None:
        if checkpoint and isinstance(self.train_dataset, RemoteDataset):
            _refuse_miscount(len(self.train_dataset), self.args.gradient_accumulation_steps)
        super()._load_optimizer_and_scheduler(checkpoint)
        self._resumed_from = checkpoint


def _refuse_miscount(batches: int, accumulated: int) -> None:
    """An old Trainer takes a short step at the end of each epoch, but leaves it out of its count."""
    if batches > accumulated and batches % accumulated and compare_versions("transformers", "<", "4.52"):
        raise LoaderError(
            f"Transformers before 4.52 resumes at the wrong place if an epoch's {batches:,} batches are not a "
            f"multiple of gradient_accumulation_steps ({accumulated:,}). Upgrade it, and resume again."
        )


def _step(dataset: RemoteDataset) -> int:
    return (dataset.batch_size or 1) * dataset.world_size


class _Batches:
    def __init__(self, source: RemoteDataset, to_inputs: Callable[[Any], Inputs]) -> None:
        self.source = source
        self.dataset, self.set_epoch, self.step = source.dataset, source.set_epoch, _step(source)
        self._to_inputs = to_inputs

    def __len__(self) -> int:
        return len(self.source)

    def __iter__(self) -> Iterator[Inputs]:
        return map(self._to_inputs, self.source)


class _Evaluation(_Batches, DataLoaderStateMixin):  # type: ignore[misc]
    """The Trainer gathers equal batches and trims the padding. Here nothing is padded, so batches differ."""

    def __init__(self, source: RemoteDataset, to_inputs: Callable[[Any], Inputs], accelerator: Any) -> None:
        super().__init__(source, to_inputs)
        self.gradient_state = GradientState()
        self._accelerator = accelerator
        self._sharded = source.world_size > 1
        self._rows: list[int] = []
        """How many samples each rank has in the present step."""
        steps = self._from_each_rank(len(source))
        if not min(steps):
            raise LoaderError("This evaluation set has fewer samples than there are ranks. Pass shard=False.")
        self._steps = max(steps)

    def __len__(self) -> int:
        return self._steps

    def __iter__(self) -> Iterator[Inputs]:
        batches = super().__iter__()
        inputs: Inputs = {}
        self.begin()
        try:
            for step in range(self._steps):
                before = self.source.stats()["samples"]
                # A rank that is a step short repeats one, which counts for nothing.
                inputs = next(batches, inputs)
                self._rows = self._from_each_rank(int(self.source.stats()["samples"] - before))
                self.end_of_dataloader = step == self._steps - 1
                yield inputs
        finally:
            self.end()

    def gather(self, outputs: Any) -> Any:
        """A row for each sample of this step, from all ranks, in the dataset's order."""
        return recursively_apply(self._gather_rows, outputs)

    def _gather_rows(self, tensor: torch.Tensor) -> torch.Tensor:
        if self._sharded:
            tensor = self._accelerator.gather(self._accelerator.pad_across_processes(tensor))
        parts = zip(tensor.chunk(len(self._rows)), self._rows, strict=True)
        return torch.cat([part[:rows] for part, rows in parts])

    def _from_each_rank(self, number: int) -> list[int]:
        if not self._sharded:
            return [number]
        return list(
            self._accelerator.gather(torch.tensor([number], device=self._accelerator.device)).tolist()
        )
