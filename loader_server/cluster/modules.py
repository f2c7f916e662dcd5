"""The user's Python files beside the config, which nodes may have no other way to see."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from loader_server.config.model import Config
from loader_server.errors import ServerError

MAX_BYTES = 64 << 20
_FACTORY = re.compile(r"\s*(?:\./)?(\w+(?:[./]\w+)*?)(?:\.py)?\s*:\s*[\w.]+\s*")


@dataclass(frozen=True)
class Modules:
    files: dict[Path, bytes]
    """By path from the config's folder."""
    named: dict[str, list[Path]]
    """For each dataset, the files that its section names as `module:function`."""

    @classmethod
    def gather(cls, config: Config) -> "Modules":
        """What the config names, and the modules and packages beside it, which those may import."""
        base = config.base
        named = {
            name: [path for path in _candidates(section.model_dump()) if (base / path).is_file()]
            for name, section in config.settings.datasets.items()
        }
        tops = {base / path.parts[0] for paths in named.values() for path in paths}
        if tops:
            tops |= {*base.glob("*.py"), *(marker.parent for marker in base.glob("*/__init__.py"))}
        files, size = {}, 0
        for top in sorted(tops):
            for path in filter(Path.is_file, top.rglob("*.py") if top.is_dir() else [top]):
                if (size := size + path.stat().st_size) > MAX_BYTES:
                    raise ServerError(
                        f"The Python files in {base} exceed the {MAX_BYTES >> 20} MiB that are sent to nodes. "
                        "Give the config and its modules a folder of their own."
                    )
                files[path.relative_to(base)] = path.read_bytes()
        return cls(files, named)

    def unpack(self, folder: Path, base: Path) -> Path:
        """Where a node finds them: `base` if it has the very same, so that `__file__` leads where it should."""
        with contextlib.suppress(OSError):
            if all((base / path).read_bytes() == content for path, content in self.files.items()):
                return base
        for path, content in self.files.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_bytes(content)
        return folder


def _candidates(value: object) -> Iterator[Path]:
    if isinstance(value, str) and (found := _FACTORY.fullmatch(value)):
        module = Path(found[1].replace(".", "/"))
        yield from (module.with_suffix(".py"), module / "__init__.py")
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _candidates(item)
