"""What data.yaml may say. Sources and transforms check their own sections when they are built."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, ByteSize, Field

from loader_server.config.fields import Location, Section, expecting, locate
from loader_server.config.params import Declared

CACHE_DIR_VARIABLE = "LOADER_SERVER_CACHE_DIR"


def _check_address(address: str) -> str:
    found = re.fullmatch(r"tcp(\+plain)?://(\[[\w:.%]+\]|[\w.*-]+):(\d+)", address)
    if not found or int(found[3]) > 65535:
        raise ValueError(f"{address!r} is not an address. Write it as tcp://HOST:PORT.")
    return address


def _check_unit(size: int) -> int:
    if 0 < size < 1000:
        raise ValueError("the unit was left out")
    return size


def _or_variable(folder: object) -> object:
    """A relative path in the variable starts at the working folder, as the shell's own do."""
    if folder is None and (named := os.environ.get(CACHE_DIR_VARIABLE)):
        return locate(named, Path.cwd())
    return folder


Bytes = Annotated[ByteSize, AfterValidator(_check_unit)]
Address = Annotated[str, AfterValidator(_check_address)]
Size = Annotated[Literal["auto"] | Bytes, expecting("auto, 0, or a size such as 8GB")]
Workers = Annotated[Literal["auto"] | Annotated[int, Field(ge=1, le=1024)], expecting("auto, or 1 to 1024")]


def _check_range(limits: tuple[float, float]) -> tuple[float, float]:
    if limits[0] >= limits[1]:
        raise ValueError("the ends are in the wrong order")
    return limits


Range = Annotated[
    tuple[float, float], AfterValidator(_check_range), expecting("[low, high], such as [0, 4095]")
]
Level = Annotated[int, Field(ge=0, le=255)]
Background = Annotated[Level | tuple[Level, Level, Level], expecting("0 to 255, or [red, green, blue]")]


class CacheConfig(Section):
    memory: Size = Field("auto", description="Decoded pixels kept in memory.")
    window: Size = Field("auto", description="Finished samples kept for other trainers.")
    dir: Annotated[Location | None, BeforeValidator(_or_variable)] = Field(
        None,
        validate_default=True,
        description=f"A folder for decoded pixels and saved indexes. The default is {CACHE_DIR_VARIABLE}.",
    )
    disk: Size = Field("auto", description="The most that the decoded pixels in dir may take.")


class DatasetConfig(Section):
    source: dict[str, Any]
    transforms: Annotated[list[Any], BeforeValidator(lambda items: [] if items is None else items)] = []
    params: Declared = Field({}, description="Numbers in the transforms that a trainer may set.")
    on_error: Literal["raise", "replace"] = "raise"
    max_bad: float = Field(0.01, ge=0, le=1, description="The share of samples that may be replaced.")
    exif: Literal["apply", "ignore"] = "apply"
    max_pixels: int = Field(200_000_000, ge=1, description="A larger image is refused before it is decoded.")
    range: Range | None = Field(None, description="What maps to 0 and 255 in files deeper than 8 bits.")
    background: Background | None = Field(None, description="What shows through transparent pixels.")
    pages: Literal["first"] | None = Field(None, description="Drops the further pages of a TIFF.")
    bands: Literal["first"] | None = Field(
        None, description="Drops the bands of a TIFF beyond its grey or RGB."
    )


class Settings(Section):
    workers: Workers = Field("auto", description="The number of worker processes.")
    address: Address | None = Field(None, description="Where other hosts reach the server.")
    key_file: Location | None = Field(None, description="The secret that a tcp:// address asks for.")
    cache: Annotated[CacheConfig, BeforeValidator(lambda keys: {} if keys is None else keys)] = Field(
        default_factory=CacheConfig
    )
    max_clients: int = Field(128, ge=1, description="How many trainers may be connected at once.")
    client_allowance: ByteSize = Field(ByteSize(256 << 20), description="Unsent bytes held for one trainer.")
    sample_timeout: float = Field(60, gt=0, description="Seconds until a silent worker is replaced.")
    datasets: dict[str, DatasetConfig] = Field(min_length=1)


@dataclass(frozen=True)
class Config:
    settings: Settings
    base: Path
    """Where relative paths start, and where the user's modules are looked up first."""
    path: Path | None
    variables: dict[str, dict[str, str]]
    """For each dataset, a digest of each ${VARIABLE} that its section uses."""
    version: tuple[int, ...] = ()
    """The file's size and times from before it was read."""
