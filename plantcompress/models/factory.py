"""Build a network by running a user's factory function."""

import inspect
import runpy
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from torch import nn

from plantcompress import cache
from plantcompress.errors import InputError, get_first_line, suggest_match
from plantcompress.models.head import add_logits_hook


def call_factory(factory: str, class_count: int) -> nn.Module:
    """Call `factory`, written as `file.py:function`, and return its network in eval mode.

    `class_count` is passed to the function's first parameter that is required or named `num_classes`.
    """
    file, function_name = _parse_factory(factory)
    try:
        with _isolate_imports(file.parent):
            namespace = runpy.run_path(str(file), run_name="plantcompress_factory")
            if function_name not in namespace:
                suggestion = suggest_match(function_name, namespace)
                raise InputError(f'{file}: function "{function_name}" is not defined. {suggestion}')
            function = namespace[function_name]
            network = function(**_bind_class_count(function, class_count))
    except InputError:
        raise
    except Exception as error:  # The user's code may raise any exception.
        raise InputError(f"{factory} failed: {type(error).__name__}: {get_first_line(error)}") from None
    if not isinstance(network, nn.Module):
        raise InputError(f"{factory} returned {type(network).__name__}; it must return a torch.nn.Module.")
    return add_logits_hook(network.eval())


def hash_factory(factory: str) -> str:
    """Return a digest of the function name and of the source files that `factory` may import."""
    file, function_name = _parse_factory(factory)
    return cache.compute_digest(cache.hash_python_program(file), function_name)


def _parse_factory(factory: str) -> tuple[Path, str]:
    file, _, function_name = factory.rpartition(":")
    return Path(file), function_name


def _bind_class_count(function: Callable[..., object], class_count: int) -> dict[str, int]:
    """Return the keyword arguments that pass `class_count` to `function`; empty if it takes none."""
    for name, parameter in inspect.signature(function).parameters.items():
        if name in ("args", "kwargs"):
            break
        if name == "num_classes" or parameter.default is parameter.empty:
            return {name: class_count}
    return {}


@contextmanager
def _isolate_imports(directory: Path) -> Iterator[None]:
    """Put `directory` on `sys.path`, and on exit remove the modules imported from it from `sys.modules`.

    Another factory can then use the same module names, and cloudpickle serializes the modules' classes by
    value for other ranks, which cannot import them.
    """
    previous_modules = set(sys.modules)
    sys.path.insert(0, str(directory))
    try:
        yield
    finally:
        new_top_level_names = [name for name in sys.modules.keys() - previous_modules if "." not in name]
        local_names = {name for name in new_top_level_names if _is_in_directory(sys.modules[name], directory)}
        for name in list(sys.modules):
            if name.partition(".")[0] in local_names:
                del sys.modules[name]
        sys.path.remove(str(directory))


def _is_in_directory(module: ModuleType, directory: Path) -> bool:
    # Reading `__dict__` avoids the `__getattr__` of lazily loaded modules.
    attributes = getattr(module, "__dict__", {})
    locations = attributes.get("__path__") or [attributes.get("__file__")]
    return any(location and Path(location).parent == directory for location in locations)
