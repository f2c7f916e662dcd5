"""Finding, calling and seeding the user's own Python code: a Dataset's factory or a transform's."""

import importlib
import os
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any, cast

from loader_protocol.generators import Generators, scramble, set_global_seeds
from loader_protocol.text import suggest
from loader_server.errors import ServerError

__all__ = ["Generators", "blaming_user", "load_factory", "seed_globals"]

MODULES_VARIABLE = "LOADER_SERVER_MODULES"
"""Names a folder that stands in for the config's, on a node that was sent the user's modules."""

_WAY_OUT = (
    "Put the code in a file beside the config (in a notebook, start its cell with `%%writefile my_data.py`), "
    'and write factory: "my_data:{}".'
)
_found_beside_a_config: set[str] = set()


def load_factory(factory: str, base: Path) -> Callable[..., Any]:
    """The callable that "module:attribute" names."""
    base = _modules_folder(base)
    module_name, attribute = _split(factory)
    _prefer_folder(module_name.partition(".")[0], base)
    with blaming_user(f"importing {module_name}"):
        try:
            found: Any = importlib.import_module(module_name)
        except ModuleNotFoundError as error:
            if not f"{module_name}.".startswith(f"{error.name}."):
                raise
            raise ServerError(
                f"there is no module {module_name!r} in {base} or among the packages of {sys.executable}. "
                + _WAY_OUT.format(attribute)
            ) from None
    for part in attribute.split("."):
        if not hasattr(found, part):
            public = [name for name in dir(found) if not name.startswith("_")]
            raise ServerError(f"{module_name} has no {attribute!r}. {suggest(part, public)}")
        found = getattr(found, part)
    if not callable(found):
        raise ServerError(f"{factory} is a {type(found).__name__}. Name a function or class that makes it.")
    return cast(Callable[..., Any], found)


@contextmanager
def blaming_user(doing: str) -> Iterator[None]:
    """Reports an exception with the frames of the user's code, and none of ours."""
    try:
        yield
    except ServerError:
        raise
    except (Exception, SystemExit) as error:
        trace = traceback.TracebackException.from_exception(error)
        ours = (
            str(Path(__file__).parents[1]) + os.sep,
            "<frozen ",
            f"{sysconfig.get_path('stdlib')}/importlib",
        )
        trace.stack[:] = [frame for frame in trace.stack[1:] if not frame.filename.startswith(ours)]
        raise ServerError(f"{doing} failed.\n{''.join(trace.format()).rstrip()}") from None


def seed_globals(seed: int) -> None:
    """Seed `random`, NumPy and, if it is imported, torch from 64 bits, and keep torch to one thread."""
    # All three are Mersenne Twisters, so that equal seeds would give them equal numbers.
    mixed = scramble(seed)
    set_global_seeds(mixed, mixed >> 32, mixed & 0xFFFFFFFF)
    if (torch := sys.modules.get("torch")) and torch.get_num_threads() != 1:
        torch.set_num_threads(1)


def _modules_folder(base: Path) -> Path:
    return Path(os.environ.get(MODULES_VARIABLE) or base)


def _split(factory: str) -> tuple[str, str]:
    module, _, attribute = (part.strip() for part in factory.partition(":"))
    if module.endswith(".py"):
        module = module.removesuffix(".py").removeprefix("./").replace("/", ".")
    if module == "__main__" or "<" in attribute:
        raise ServerError(
            f"the server is a program of its own, so it cannot see {factory}, which only your script or "
            f"notebook has. {_WAY_OUT.format(attribute.rpartition('.')[2])} Or keep it where it is, and give "
            "the Dataset to loader_server.DataLoader, which needs no config."
        )
    if not all(part.isidentifier() for part in attribute.split(".")) or not all(module.split(".")):
        raise ServerError(f'the factory {factory!r} should be "module:function", such as "my_data:build".')
    return module, attribute


def _prefer_folder(package: str, base: Path) -> None:
    sys.path[:] = [str(base), *(entry for entry in sys.path if entry != str(base))]
    importlib.invalidate_caches()
    beside = PathFinder.find_spec(package, [str(base)])
    if beside is None or beside.origin is None:
        return
    if package in sys.modules and _file_of(sys.modules[package]) != beside.origin:
        if package not in _found_beside_a_config:
            raise ServerError(f"{beside.origin} has the name of a module that the server uses. Rename it.")
        for name in [name for name in sys.modules if name.partition(".")[0] == package]:
            del sys.modules[name]  # It belongs to another config that this process has read.
    _found_beside_a_config.add(package)


def _file_of(module: object) -> str:
    """Read from the dict, since asking a lazy module for an attribute would import more."""
    return str(vars(module).get("__file__") or "") if issubclass(type(module), ModuleType) else ""
