"""Checkpoints from which training resumes, bit-identically, at the end of an epoch.

A checkpoint is a safetensors file. Its tensor keys are "SECTION/NAME", where a section is "module", "best" or
the index of a parameter in the optimizer. Its metadata holds the other values as JSON, and a checksum.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from torch.optim import Optimizer

from plantcompress import cache
from plantcompress.formats.report import EpochMetrics

MODULE_SECTION = "module"
BEST_WEIGHTS_SECTION = "best"


@dataclass(kw_only=True)
class TrainingState:
    """The mutable state of a training run.

    `scores` has the score of each validated epoch. `best_weights` is the network's state dict at the best.
    """

    module: nn.Module
    optimizer: Optimizer
    history: list[EpochMetrics] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)
    elapsed_seconds: float = 0.0
    best_weights: dict[str, Tensor] = field(default_factory=dict)


def save_checkpoint(state: TrainingState, file: Path) -> None:
    """Write `state` to `file` atomically."""
    sections = {
        MODULE_SECTION: state.module.state_dict(),
        BEST_WEIGHTS_SECTION: state.best_weights,
        **state.optimizer.state_dict()["state"],
    }
    tensors = {}
    scalars = {}
    for section, values in sections.items():
        for name, value in values.items():
            if isinstance(value, Tensor):
                # safetensors rejects tensors that are channels-last or share memory.
                tensors[f"{section}/{name}"] = value.cpu().clone(memory_format=torch.contiguous_format)
            else:
                scalars[f"{section}/{name}"] = value
    metadata = {
        "scalars": json.dumps(scalars),
        "history": json.dumps([metrics.model_dump() for metrics in state.history]),
        "scores": json.dumps(state.scores),
        "elapsed_seconds": json.dumps(state.elapsed_seconds),
    }
    metadata["checksum"] = _compute_checksum(tensors, metadata)
    temporary_file = file.with_suffix(".tmp")
    # Unlike `save_file`, this raises OSError on a full disk.
    temporary_file.write_bytes(safetensors.torch.save(tensors, metadata))
    temporary_file.replace(file)


def load_checkpoint(state: TrainingState, file: Path) -> None:
    """Restore `state` in place from `file`. If the file is missing or corrupt, leave `state` unchanged."""
    try:
        with safe_open(file, framework="pt") as reader:
            metadata = reader.metadata() or {}
            # Cloning releases the memory map, so that the next checkpoint can replace the file.
            tensors = {key: reader.get_tensor(key).clone() for key in reader.offset_keys()}
    except FileNotFoundError, SafetensorError:
        return
    stored_checksum = metadata.pop("checksum", None)
    if stored_checksum != _compute_checksum(tensors, metadata):
        return

    sections: dict[str, dict[str, Any]] = {}
    for key, value in (tensors | json.loads(metadata["scalars"])).items():
        section, _, name = key.partition("/")
        sections.setdefault(section, {})[name] = value
    state.module.load_state_dict(sections.pop(MODULE_SECTION))
    state.best_weights = sections.pop(BEST_WEIGHTS_SECTION, {})
    state.history = [EpochMetrics(**values) for values in json.loads(metadata["history"])]
    state.scores = json.loads(metadata["scores"])
    state.elapsed_seconds = json.loads(metadata["elapsed_seconds"])
    _load_optimizer_state(state.optimizer, {int(index): values for index, values in sections.items()})


def hash_tensors(tensors: Mapping[str, Tensor]) -> str:
    """Hash the names, shapes, dtypes and values of `tensors`, whatever their order, device or layout."""
    hasher = xxhash.xxh3_128()
    for name in sorted(tensors):
        tensor = tensors[name]
        hasher.update(f"{name}{tuple(tensor.shape)}{tensor.dtype}".encode())
        hasher.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy())
    return hasher.hexdigest()


def _compute_checksum(tensors: dict[str, Tensor], metadata: dict[str, str]) -> str:
    return cache.compute_digest(hash_tensors(tensors), metadata)


def _load_optimizer_state(optimizer: Optimizer, parameter_states: dict[int, dict[str, Any]]) -> None:
    """Load the state of each parameter, by its index in `optimizer`."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for index, parameter_state in parameter_states.items():
        parameter = parameters[index]
        for name, value in parameter_state.items():
            # Fused optimizers require each moment to have the memory format of its parameter.
            if isinstance(value, Tensor) and value.shape == parameter.shape:
                parameter_state[name] = torch.empty_like(parameter).copy_(value)
    optimizer.load_state_dict(optimizer.state_dict() | {"state": parameter_states})
