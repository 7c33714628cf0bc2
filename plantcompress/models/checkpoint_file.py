"""Find the state dict and the class names in a checkpoint, without executing any code in it."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor

from plantcompress.errors import InputError, get_first_line
from plantcompress.models.safe_pickle import read_torch_file
from plantcompress.models.weight_sources import find_transformers_checkpoint, list_tensor_files

StateDict = dict[str, Tensor]

# Training frameworks nest the state dict under one of these keys.
WRAPPER_KEYS = ("state_dict", "model_state_dict", "model_state", "model", "net", "module")
# Matches a key, or a prefix of keys, that holds the exponential moving average (EMA) of the weights.
EMA_PATTERN = re.compile(r"(^|[._])ema($|[._])", re.IGNORECASE)
# Matches a key that holds class names, such as `class_to_idx`, `id2label`, `classes` or fastai's `vocab`.
CLASS_KEY_PATTERN = re.compile(r"class|label|categor|^names$|^vocab$", re.IGNORECASE)
MAX_NESTING_DEPTH = 4


@dataclass(frozen=True)
class Checkpoint:
    """The content of the weights file `file`."""

    file: Path
    state_dict: StateDict
    class_lists: list[list[str]]
    """Every stored list that may be the class names in output order."""


def read_checkpoint(path: Path) -> Checkpoint:
    """Read a safetensors file, a `torch.save` file or a transformers directory. EMA weights are preferred."""
    transformers_checkpoint = find_transformers_checkpoint(path)
    state_dict: StateDict = {}
    class_lists = []
    files = [path]
    if transformers_checkpoint is not None:
        files = list_tensor_files(transformers_checkpoint.weights_file)
        class_lists.append(transformers_checkpoint.list_labels())
    for file in files:
        content = _read_file(file)
        state_dict |= _find_state_dict(content, file)
        class_lists += _find_class_lists(content)
    return Checkpoint(path, state_dict, class_lists)


def _read_file(file: Path) -> object:
    """Return the content of `file`. That of a safetensors file is its tensors and its parsed metadata."""
    if file.suffix.lower() == ".onnx":
        raise InputError(
            f"{file}: an ONNX file is unsupported as `weights`, which takes a PyTorch checkpoint. To compare "
            "it with a run, use `plantcompress measure FILE --data PATH --classes ... --mean ... --std ...`."
        )
    try:
        if file.suffix.lower() != ".safetensors":
            return read_torch_file(file)
        with safe_open(file, framework="pt") as reader:
            content: dict[str, Any] = {}
            for key, text in (reader.metadata() or {}).items():
                with suppress(ValueError):
                    content[key] = json.loads(text)
            return content | {key: reader.get_tensor(key) for key in reader.keys()}  # noqa: SIM118
    except InputError:
        raise
    except Exception as error:  # A corrupt pickle can raise any exception.
        reason = get_first_line(error)
        if "TorchScript" in reason:
            reason = "it is a TorchScript archive, whose code is not run. Save its `state_dict()`."
        raise InputError(f"{file}: not a readable weights file: {reason}") from None


def _find_state_dict(content: object, file: Path) -> StateDict:
    state_dict = _unwrap_state_dict(content, depth=0, visited_ids=set())
    if state_dict:
        return state_dict
    if any(_is_pickled_module(mapping) for mapping in _walk_mappings(content)):
        raise InputError(
            f"{file}: contains a whole pickled module, which is not loaded because that executes code. "
            "Save only the state dict: torch.save(model.state_dict(), FILE)."
        )
    raise InputError(f"{file}: contains no state dict.")


def _unwrap_state_dict(content: object, depth: int, visited_ids: set[int]) -> StateDict:
    """Return the tensors under an EMA key or a wrapper key, or else those of `content` itself.

    Without any, the tensors of all nested mappings are returned, each prefixed with its mapping's key.
    """
    if not isinstance(content, Mapping) or _is_pickled_module(content):
        return {}
    if depth > MAX_NESTING_DEPTH or id(content) in visited_ids:
        return {}
    visited_ids.add(id(content))
    items = {key: value for key, value in content.items() if isinstance(key, str)}
    # The wrapper keys are visited first, in case that another key refers to the same mapping.
    keys = sorted(items, key=lambda key: key not in WRAPPER_KEYS)
    nested = {key: _unwrap_state_dict(items[key], depth + 1, visited_ids) for key in keys}
    ema_tensors = next((nested[key] for key in nested if EMA_PATTERN.search(key) and nested[key]), {})
    tensors = next((nested[key] for key in WRAPPER_KEYS if nested.get(key)), {})
    # A scalar tensor alone, such as the best loss, is not a state dict.
    if not tensors and any(isinstance(value, Tensor) and value.dim() for value in items.values()):
        tensors = {key: value for key, value in items.items() if isinstance(value, Tensor)}
    if not tensors and not ema_tensors:
        return {f"{key}.{name}": tensor for key in nested for name, tensor in nested[key].items()}
    return _merge_ema_tensors(tensors, ema_tensors)


def _merge_ema_tensors(tensors: StateDict, ema_tensors: StateDict) -> StateDict:
    """Return the EMA weights if there are any. Some trainers average the parameters but not the buffers."""
    if len(ema_tensors) >= len(tensors):
        return ema_tensors
    averaged_tensors = {key.removeprefix("module."): tensor for key, tensor in ema_tensors.items()}
    return {key: averaged_tensors.get(key.removeprefix("module."), tensor) for key, tensor in tensors.items()}


def _is_pickled_module(mapping: Mapping[Any, Any]) -> bool:
    return "_modules" in mapping and "_parameters" in mapping


def _walk_mappings(content: object) -> Iterator[Mapping[Any, Any]]:
    """Yield each mapping in `content` once, breadth first. Pickled objects can refer to each other."""
    visited_ids = set()
    values = [content]
    for _ in range(MAX_NESTING_DEPTH):
        nested_values: list[object] = []
        for value in values:
            if isinstance(value, Mapping) and id(value) not in visited_ids:
                visited_ids.add(id(value))
                nested_values += value.values()
                yield value
        values = nested_values


def _find_class_lists(content: object) -> list[list[str]]:
    class_lists = []
    for mapping in _walk_mappings(content):
        for key, value in mapping.items():
            if isinstance(key, str) and CLASS_KEY_PATTERN.search(key):
                class_lists.append(_parse_class_names(value))
    return [names for names in class_lists if names]


def _parse_class_names(value: object) -> list[str]:
    """Return the names in a list, or in a mapping between names and the indices 0, 1, ...; else none."""
    if isinstance(value, Mapping):
        has_index_values = all(type(index) is int for index in value.values())
        pairs = zip(value.values(), value, strict=True) if has_index_values else value.items()
        names_by_index = {str(index): name for index, name in pairs}
        value = [names_by_index.get(str(index)) for index in range(len(value))]
    if isinstance(value, list | tuple) and all(isinstance(name, str) for name in value):
        return list(value)
    return []
