"""A folder with a subfolder for each class, or a flat folder without labels."""

import numpy as np

from loader_protocol.hashing import digest
from loader_server.config.fields import Location
from loader_server.errors import ServerError
from loader_server.sources.base import Context, Source, SourceSpec
from loader_server.sources.files import FileSource
from loader_server.sources.listing import EXTENSIONS, images_under, scan
from loader_server.sources.names import Names


class ImageFolderSpec(SourceSpec):
    root: Location

    def open(self, context: Context) -> Source:
        classes, loose = scan(self.root)
        names, counts = Names(), []
        for images in (images_under(self.root, name) for name in classes) if classes else [loose]:
            counts.append(len(images))
            for image in images:
                names.append(image)
        if not names:
            raise ServerError(f"there are no images in {self.root} (looked for {', '.join(EXTENSIONS)}).")
        if 0 in counts:
            raise ServerError(f"the class folder {self.root}/{classes[counts.index(0)]} has no images.")
        source = FileSource(self.root, names)
        source.classes = classes
        source.labels = np.repeat(np.arange(len(classes)), counts) if classes else None
        source.fingerprint = digest(names.digest(), classes)
        return source
