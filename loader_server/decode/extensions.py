"""Which files are taken for images by their names. How one is decoded follows from its first bytes."""

import functools
from importlib.util import find_spec

from PIL import features

JPEG = (".jpg", ".jpeg", ".jpe", ".jfif")
_AVIF, _HEIC = (".avif", ".avifs"), (".heic", ".heif", ".hif")
EXTENSIONS = (
    *JPEG, ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".ppm", ".pgm", *_AVIF, *_HEIC,
    ".jp2", ".j2k", ".j2c", ".jpc", ".jpf", ".jpx", ".apng", ".mpo", ".pbm", ".pnm", ".pfm", ".qoi", ".tga",
    ".pcx", ".dcx", ".dib", ".dds", ".blp", ".psd", ".sgi", ".ras", ".ico", ".icns", ".xbm", ".xpm", ".pxr",
)  # fmt: skip

_AMBIGUOUS = (
    ".fits", ".fit", ".pcd", ".rgb", ".rgba", ".bw", ".im", ".msp", ".gbr", ".cur", ".fli", ".flc", ".ftc",
    ".ftu", ".icb", ".vda", ".vst",
)  # fmt: skip
"""Pillow reads images with these, but they also stand for tables, point clouds, raw buffers and the like."""
_UNREADABLE = (
    ".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2", ".pef", ".srw", ".dcm", ".dicom", ".nii",
    ".exr", ".hdr", ".svs", ".ndpi", ".czi", ".nd2", ".jxl", ".jxr", ".svg", ".eps", ".ps", ".wmf", ".emf",
)  # fmt: skip
"""Pillow cannot read these, or only by starting another program."""


@functools.cache
def missing_decoder(extension: str) -> str:
    """How to get the decoder for this extension, if it is not installed."""
    if extension in _HEIC and not find_spec("pillow_heif"):
        return "pip install 'loader-server[heic]'"
    if extension in _AVIF and "avif" not in features.get_supported_modules():
        return "pip install 'pillow>=11.3'"
    return ""


def way_to_serve(extension: str) -> str:
    """For a picture that is not listed by default. Empty for any other file."""
    if extension in _AMBIGUOUS:
        return "if they are images, list them in `extensions`"
    if extension in _UNREADABLE:
        return "convert them, or read them in a `python` source"
    return missing_decoder(extension)
