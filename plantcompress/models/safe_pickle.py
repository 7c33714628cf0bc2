"""Read a `torch.save` file without importing or calling anything that it names.

`torch.load` uses this module as its `pickle_module`, through `Unpickler` and `load`.
"""

import pickle
import sys
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, Self

import torch

from plantcompress.errors import InputError

# The only callables that a file can reach. Each builds a container, or a tensor from the file's storage.
CONSTRUCTORS: dict[str, Callable[..., object]] = {
    "torch._utils._rebuild_tensor": torch._utils._rebuild_tensor,
    "torch._utils._rebuild_tensor_v2": torch._utils._rebuild_tensor_v2,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
    "collections.OrderedDict": OrderedDict,
}
# These would be inert like any other name, but no trainer saves them, so the user is told about the file.
SYSTEM_MODULES = (
    "os",
    "posix",
    "nt",
    "sys",
    "subprocess",
    "socket",
    "shutil",
    "runpy",
    "importlib",
    "ctypes",
)
SYSTEM_BUILTINS = ("eval", "exec", "compile", "open", "__import__")


class InertObject(dict[Any, Any]):
    """Replaces any other pickled class, function or object. It keeps only the items and attributes."""

    def __init__(self, *_arguments: object, **_keywords: object) -> None:
        super().__init__()

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def __call__(self, *_arguments: object) -> Self:
        return type(self)()

    def __setstate__(self, state: object) -> None:
        if isinstance(state, dict):
            self.update(state)

    def extend(self, _items: object) -> None:
        """Discard the items of a pickled list subclass."""

    append = extend
    add = extend


class _SystemCallError(Exception):
    """The pickle names a function of `SYSTEM_MODULES` or `SYSTEM_BUILTINS`."""


class Unpickler(pickle.Unpickler):
    """Resolves each global to one of `CONSTRUCTORS` or to `InertObject`."""

    def find_class(self, module: str, name: str) -> Any:
        is_system_builtin = module in ("builtins", "__builtin__") and name in SYSTEM_BUILTINS
        if is_system_builtin or module.partition(".")[0] in SYSTEM_MODULES:
            raise _SystemCallError(f"{module}.{name}")
        constructor = CONSTRUCTORS.get(f"{module}.{name}")
        if constructor is None:
            return InertObject
        # A pickle can set attributes of any object that it obtains, so it gets a new function.
        return lambda *arguments: constructor(*arguments)


def load(file: BinaryIO, **options: Any) -> object:
    """Read one pickle from `file`. The name is that of `pickle.load`."""
    return Unpickler(file, **options).load()


def read_torch_file(file: Path) -> object:
    """Return the content of `file`, with an `InertObject` for each object that is not plain data."""
    # torch's own restricted unpickler reads more tensor types, but rejects a file with any other object.
    with suppress(pickle.UnpicklingError):
        return torch.load(file, map_location="cpu", weights_only=True)
    try:
        return torch.load(file, map_location="cpu", weights_only=False, pickle_module=sys.modules[__name__])
    except _SystemCallError as error:
        raise InputError(
            f"{file}: contains pickled code that calls {error}. It was not run. Do not trust this file."
        ) from None
