"""Adds OpenCV to the package's dependencies, unless the environment brings its own.

OpenCV's four wheels all write to `cv2/`, and a requirement cannot say "any of them".
"""

import os

from hatchling.metadata.plugin.interface import MetadataHookInterface


class OpenCV(MetadataHookInterface):
    def update(self, metadata: dict[str, object]) -> None:
        keep = os.environ.get("LOADER_SERVER_KEEP_OPENCV") == "1"
        metadata["dependencies"] = [*self.config["dependencies"], *([] if keep else [self.config["opencv"]])]
