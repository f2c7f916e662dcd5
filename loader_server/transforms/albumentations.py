"""Sends boxes, with their masks and keypoints, through an Albumentations transform."""

import copy
import random
import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray

from loader_server.errors import ServerError
from loader_server.runtime.user_code import Generators


def is_albumentations(transform: object) -> bool:
    return any(kind.__module__.startswith("albumentations.") for kind in type(transform).__mro__)


class ObjectCompose:
    """A copy of the transform in a `Compose` that takes our arrays, whichever formats the user's own names.

    Each box carries its row's number, which tells what became of everything else in that row.
    """

    def __init__(self, transform: Any, with_keypoints: bool) -> None:
        import albumentations as library  # type: ignore[import-untyped]

        transform = copy.deepcopy(transform)
        is_compose = isinstance(transform, library.Compose)
        steps, processors = (transform.transforms, transform.processors) if is_compose else ([transform], {})
        boxes = processors["bboxes"].params if "bboxes" in processors else library.BboxParams("pascal_voc")
        boxes.format, boxes.label_fields = "pascal_voc", None
        points = library.KeypointParams("xy", remove_invisible=False) if with_keypoints else None
        if points:
            steps = [each for step in steps for each in (library.Lambda(keypoints=_hide_outside), step)]
        with warnings.catch_warnings(action="ignore"):  # That no step moves boxes is no fault.
            self._compose = library.Compose(steps, boxes, points, p=transform.p if is_compose else 1)
        self._generators = Generators(self._compose)

    def __call__(self, image: NDArray[Any], target: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """`target` is as torchvision's transforms get it. The global generators must have been seeded."""
        import torch
        from torchvision.ops import box_convert

        form, count = target["boxes"].format.value.lower(), len(target["labels"])
        corners = box_convert(target["boxes"].data, form, "xyxy").numpy().clip(0, image.shape[1::-1] * 2)
        given: dict[str, Any] = {"bboxes": np.column_stack([corners, np.arange(count)]).astype(np.float32)}
        if "masks" in target and count:
            given["masks"] = target["masks"].numpy()
        if "keypoints" in target:
            places = np.vstack([target["keypoints"].numpy().reshape(-1, 2), target["handedness"].numpy()])
            given["keypoints"] = np.column_stack([places, np.append(target["visibility"].numpy(), [0] * 3)])
        self._generators.seed(random.getrandbits(64))
        result = self._compose(image=image, **given)

        moved = np.asarray(result["bboxes"], np.float32).reshape(-1, 5)
        rows = moved[:, 4].astype(np.intp)
        has_copies = len(set(rows.tolist())) < len(rows) and "masks" in given
        if has_copies or len(result.get("keypoints", ())) != len(given.get("keypoints", ())):
            raise ServerError(
                "has masks or keypoints, which cannot be told from their copies in a reflected border. Give the "
                "Albumentations transforms a constant `border_mode`."
            )
        back = {key: target[key].numpy()[rows] for key in ("labels", "iscrowd")}
        back["boxes"] = box_convert(torch.from_numpy(moved[:, :4]), "xyxy", form)
        if "masks" in target:
            size = (
                result["image"].shape[-2:] if torch.is_tensor(result["image"]) else result["image"].shape[:2]
            )
            back["masks"] = np.asarray(result["masks"])[rows] if count else np.zeros((0, *size), np.uint8)
        if "keypoints" in target:
            points = np.asarray(result["keypoints"])
            own = points[:-3].reshape(*target["visibility"].shape, 3)[rows]
            back |= {"keypoints": own[..., :2], "visibility": own[..., 2], "handedness": points[-3:, :2]}
        return result["image"], back


def _hide_outside(points: NDArray[Any], shape: tuple[int, ...], **params: Any) -> NDArray[Any]:
    """What one step crops away must not come back in the next one's padding. The last column is the visibility."""
    points = points.copy()
    points[((points[:, :2] < 0) | (points[:, :2] > shape[1::-1])).any(1), -1] = 0
    return points
