"""Takes a sample apart into its structure and its leaves."""

import dataclasses
import enum
import functools
import keyword
import sys
import typing
import warnings
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterable, Mapping
from pathlib import PosixPath, PurePosixPath, PureWindowsPath
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from loader_protocol.codec import pack_layout
from loader_protocol.samples import DEFAULT_FACTORIES, TV_TENSORS, Dtype, Finish, Layout, Plain
from loader_server.errors import ServerError
from loader_server.sample.field import AsTensor, Each, Planes

_DTYPES: dict[np.dtype[Any], Dtype] = {np.dtype(n): n for n in typing.get_args(Dtype) if n != "bfloat16"}
_NUMBERS: dict[type, tuple[type, tuple[Any, ...]]] = {
    kind: (np.dtype(dtype).type, ("number", (), (), "", dtype, ()))
    for kind, dtype in (
        (bool, "bool"), (int, "int64"), (float, "float64"), (complex, "complex128"),
        (np.int64, "int64"), (np.float32, "float32"),
    )
}  # fmt: skip
"""For each common type of number, its NumPy scalar and its tree spec."""
_PATHS = {PosixPath: "Path", PurePosixPath: "PurePosixPath", PureWindowsPath: "PureWindowsPath"}
_LEAVES = (np.generic, np.ndarray, str, AsTensor)
_MAX_DEPTH = 64

TreeSpec = tuple[Any, ...]
"""The arguments of a `Layout`, as nested tuples, which are much quicker to make and compare."""


class Flat(NamedTuple):
    tree_spec: TreeSpec
    arrays: list[NDArray[Any] | Planes]
    values: list[Plain]


class Stacked(NamedTuple):
    """Many samples of one structure at once. Each array has a row for each."""

    samples: int
    tree_spec: TreeSpec
    arrays: list[NDArray[Any] | Planes]


def flatten(sample: object) -> Flat:
    arrays: list[NDArray[Any] | Planes] = []
    values: list[Plain] = []
    return Flat(_walk(sample, arrays, values), arrays, values)


@functools.lru_cache(maxsize=256)
def packed_layout(tree_spec: TreeSpec) -> bytes:
    return pack_layout(_layout(tree_spec))


def _layout(tree_spec: TreeSpec) -> Layout:
    kind, children, *rest = tree_spec
    return Layout(kind, tuple(map(_layout, children)), *rest)


def _walk(value: Any, arrays: list[NDArray[Any] | Planes], values: list[Plain], depth: int = 0) -> TreeSpec:
    # The commonest types first, and by identity: with small samples, this walk is most of the work.
    exact = type(value)
    if number := _NUMBERS.get(exact):
        return _number(value, *number, arrays)
    if exact is tuple and depth < _MAX_DEPTH:
        return ("tuple", tuple([_walk(item, arrays, values, depth + 1) for item in value]), (), "")
    if exact is np.ndarray:
        return _array("ndarray", value, arrays)
    if (torch := sys.modules.get("torch")) and exact is torch.Tensor:
        try:
            array = value.numpy()
        except (TypeError, RuntimeError):
            return _tensor(torch, value, arrays, values)
        return _array("tensor", array, arrays)
    if exact is Planes:
        arrays.append(value)
        height, width, channels = value.pixels.shape
        erased = () if value.erased is None else (_walk(value.erased, arrays, values),)
        return ("tensor", erased, (), "", "uint8", (channels, height, width), value.finish)
    if branch := _branch(value):
        if depth == _MAX_DEPTH:
            raise ServerError(
                f"holds itself, or is nested more than {_MAX_DEPTH} deep. Return a flatter sample."
            )
        kind, items, keys, name = branch
        return (kind, tuple([_walk(item, arrays, values, depth + 1) for item in items]), keys, name)
    if value is None or isinstance(value, str | bytes):
        values.append(value if value is None or isinstance(value, bytes) else _text(value))
        return ("value", ())
    if isinstance(value, np.generic):
        return _array("number", np.asarray(value), arrays)
    if isinstance(value, np.ndarray):
        if type(value) is not np.ndarray and isinstance(value, np.ma.MaskedArray):
            raise ServerError(
                "holds a masked array, whose mask would be lost. Return its .data and its .mask."
            )
        return _array("ndarray", value, arrays)
    if type(value) is AsTensor:
        return (*_array("tensor", value.array, arrays), Finish(value.dtype) if value.dtype else None)
    if isinstance(value, Image.Image):
        return _pillow(value, arrays, values)
    if torch and isinstance(value, torch.Tensor):
        return _tensor(torch, value, arrays, values)
    for base, number in _NUMBERS.items():
        if isinstance(value, base):
            return _number(value, *number, arrays)
    raise ServerError(
        f"holds a {type(value).__name__}, which cannot be sent. Return tensors, arrays, numbers, strings, paths, "
        "None and Pillow images, in tuples, lists, dicts and dataclasses."
    )


def _branch(value: Any) -> tuple[str, Iterable[Any], tuple[Plain, ...], str] | None:
    """The kind, the items, the keys and the name of a value that has parts."""
    kind = type(value)
    if kind is dict:
        return ("dict", value.values(), _keys(value), "")
    if isinstance(value, enum.Enum):
        return ("enum", (_enum_value(value), value.name or str(value.value)), (), kind.__name__)
    if isinstance(value, (tuple, list)):
        if hasattr(value, "_fields"):
            return ("namedtuple", value, tuple(value._fields), kind.__name__)
        return ("tuple" if isinstance(value, tuple) else "list", value, (), "")
    if isinstance(value, _LEAVES):
        return None
    if isinstance(value, Mapping):
        name = kind.__name__ if kind in (OrderedDict, Counter) else ""
        if isinstance(value, defaultdict) and isinstance(value.default_factory, type):
            name = DEFAULT_FACTORIES.get(value.default_factory, "")
        return ("dict", value.values(), _keys(value), name)
    if kind is Each:
        return ("each", (value.value,), (), "")
    if kind in _PATHS:
        return ("path", (str(value),), (), _PATHS[kind])
    if dataclasses.is_dataclass(kind):
        fields = _fields(value)
        return ("dataclass", [getattr(value, field) for field in fields], fields, kind.__name__)
    return None


def _fields(value: Any) -> tuple[str, ...]:
    """A dataclass's fields, and the public attributes that it was given besides."""
    declared = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
    added = [name for name in getattr(value, "__dict__", ()) if not name.startswith("_")]
    if odd := [name for name in added if not name.isidentifier() or keyword.iskeyword(name)]:
        raise ServerError(f"holds a {type(value).__name__} with the attribute {odd[0]!r:.80}. Rename it.")
    return tuple(dict.fromkeys(declared + added))


def _enum_value(member: enum.Enum) -> object:
    """Only a member that equals its value will equal the look-alike that the trainer gets."""
    if not isinstance(member, int | float | str | bytes) or member != member.value:
        raise ServerError(
            f"holds {member!r:.80}, and an Enum cannot be sent. Return its .name or its .value, or make "
            f"{type(member).__name__} an IntEnum or a StrEnum."
        )
    return member.value


def _number(value: Any, scalar: type, tree_spec: TreeSpec, arrays: list[NDArray[Any] | Planes]) -> TreeSpec:
    try:
        # It serves as an array with no axis, and is quicker to make and to stack.
        arrays.append(scalar(value))
        return tree_spec
    except OverflowError:
        raise ServerError(
            f"holds an integer of {value.bit_length()} bits and a sign, which int64 cannot hold. "
            "Return it as a string, or as a numpy.uint64 if it fits."
        ) from None


def _tensor(torch: Any, tensor: Any, arrays: list[NDArray[Any] | Planes], values: list[Plain]) -> TreeSpec:
    kind = type(tensor)
    if kind is not torch.Tensor:
        from loader_server.intercept.floats import for_wire  # It imports torch.

        if narrow := for_wire(tensor):
            levels, finish = narrow
            if levels.ndim == 3:
                return _walk(Planes(levels.transpose(1, 2, 0), finish), arrays, values)
            return (*_array("tensor", levels, arrays), finish)
        kind = type(tensor)
    if kind is not torch.Tensor and kind is not torch.nn.Parameter and not tensor.is_nested:
        name = kind.__name__
        with torch._C.DisableTorchFunctionSubclass():  # Or `set_return_type` would keep the class.
            plain = tensor.as_subclass(torch.Tensor)
        if name not in TV_TENSORS or not kind.__module__.startswith("torchvision.tv_tensors"):
            warnings.warn(
                f"A sample holds a {name}, which arrives as a plain tensor. Return its metadata beside it, or "
                "use one of torchvision's tv_tensors.",
                stacklevel=1,
            )
            return _walk(plain, arrays, values)
        metadata = {key: getattr(tensor, key) for key in TV_TENSORS[name] if hasattr(tensor, key)}
        if "format" in metadata:
            metadata["format"] = metadata["format"].name
        return ("tv_tensor", (_walk(plain, arrays, values), _walk(metadata, arrays, values)), (), name)
    if tensor.is_nested:
        raise ServerError("holds a nested tensor, which cannot be sent. Return its .unbind().")
    if tensor.layout != torch.strided:
        raise ServerError(f"holds a {tensor.layout} tensor, which cannot be sent. Return its .to_dense().")
    if tensor.dtype == torch.bfloat16:
        arrays.append(tensor.detach().view(torch.int16).numpy(force=True))
        return ("tensor", (), (), "", "bfloat16", tuple(tensor.shape))
    try:
        return _array("tensor", tensor.numpy(force=True), arrays)
    except (TypeError, NotImplementedError):
        raise ServerError(
            f"holds a tensor of {tensor.dtype} on {tensor.device}, which cannot be sent. "
            "Return one of an ordinary type, such as float32, on the CPU."
        ) from None


def _text(value: str) -> str:
    """A plain string that the codec is sure to take."""
    return value.encode(errors="surrogateescape").decode(errors="surrogateescape")


def _keys(mapping: Mapping[Any, Any]) -> tuple[Plain, ...]:
    if set(map(type, mapping)) == {str}:
        return tuple(mapping)
    keys = tuple(key.item() if isinstance(key, np.generic) else key for key in mapping)
    if not all(-(2**63) <= key < 2**64 if isinstance(key, int) else isinstance(key, Plain) for key in keys):
        raise ServerError(
            f"holds a dict with the keys {list(keys)!r:.80}. Use strings or 64-bit numbers as keys."
        )
    return keys


def _array(kind: str, array: NDArray[Any], arrays: list[NDArray[Any] | Planes]) -> TreeSpec:
    if (dtype := _DTYPES.get(array.dtype)) is None:
        if (dtype := _DTYPES.get(array.dtype.newbyteorder("="))) is None:
            raise ServerError(f"holds an array of {array.dtype}, which has no tensor type. Make it a list.")
        array = array.astype(dtype)
    arrays.append(array)
    return (kind, (), (), "", dtype, array.shape)


def _pillow(image: Image.Image, arrays: list[NDArray[Any] | Planes], values: list[Plain]) -> TreeSpec:
    pixels = np.atleast_3d(np.asarray(image))
    if pixels.dtype == np.uint8:
        return _walk(Planes(pixels), arrays, values)
    if pixels.dtype == np.bool_:  # Pillow stores True as 255, which torch would misread.
        pixels = pixels.view(np.uint8) != 0
    return _array("tensor", pixels.transpose(2, 0, 1), arrays)
