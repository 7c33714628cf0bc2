"""Save a model as JSON and safetensors, and load it again with its pruned dimensions."""

import os
import re
import shutil
from pathlib import Path
from typing import get_args

import safetensors.torch
import torch
from torch import nn

from plantcompress.errors import InputError, get_first_line
from plantcompress.formats.model_metadata import DimensionName, ModelMetadata, ModuleDimensions
from plantcompress.formats.run_directory import ModelDirectory
from plantcompress.models.attention import patch_pruned_attention
from plantcompress.models.builder import create_model
from plantcompress.models.checkpoint_file import StateDict, read_checkpoint
from plantcompress.models.checkpoints import assign_tensors, omit_auxiliary_heads
from plantcompress.models.custom_head import install_custom_head
from plantcompress.models.factory import call_factory
from plantcompress.models.model import Model
from plantcompress.models.registry import FACTORY_ARCH

QUANTIZATION_KEY_PREFIX = "quantization/"


def save_model(model: Model, directory: Path) -> None:
    """Write the weights file and the metadata file of `model` into the existing `directory`."""
    model_directory = ModelDirectory(directory)
    tensors = model.network.state_dict()
    for key, tensor in model.quantization_state.items():
        tensors[QUANTIZATION_KEY_PREFIX + key] = tensor
    _write_tensors(tensors, model_directory.weights_file)
    model_directory.write_metadata(model.metadata)
    # `save_file` creates its file with mode 0600, whatever the umask.
    shutil.copymode(model_directory.metadata_file, model_directory.weights_file)


def load_model(directory: Path, factory: str | None = None) -> Model:
    """Load the model that `save_model` wrote to `directory`.

    The only user code that can run is `factory`, which comes from the caller and never from `directory`.
    """
    model_directory = ModelDirectory(directory)
    metadata = model_directory.read_metadata()
    network = _build_unpruned_network(metadata, factory, directory)

    state_dict = {}
    quantization_state = {}
    for key, tensor in sorted(read_checkpoint(model_directory.weights_file).state_dict.items()):
        if key.startswith(QUANTIZATION_KEY_PREFIX):
            quantization_state[key.removeprefix(QUANTIZATION_KEY_PREFIX)] = tensor
        else:
            state_dict[key] = tensor
    try:
        if metadata.custom_head is not None:
            install_custom_head(network, metadata.custom_head, len(metadata.classes))
        _resize_modules(network, metadata.shapes, state_dict)
        assign_tensors(network, omit_auxiliary_heads(state_dict, network.state_dict()))
    except (AttributeError, RuntimeError) as error:
        raise InputError(
            f"{directory}: {model_directory.weights_file.name} does not match "
            f"{model_directory.metadata_file.name}: {get_first_line(error)}"
        ) from None
    return Model(network, metadata, quantization_state)


def get_module_dimensions(network: nn.Module) -> ModuleDimensions:
    """Return the integer attributes that pruning can change, by module name."""
    module_dimensions: ModuleDimensions = {}
    for module_name, module in network.named_modules():
        attributes = vars(module)
        dimensions = {
            name: attributes[name] for name in get_args(DimensionName) if type(attributes.get(name)) is int
        }
        if dimensions:
            module_dimensions[module_name] = dimensions
    return module_dimensions


def _write_tensors(tensors: StateDict, file: Path) -> None:
    """Write a safetensors file. An I/O failure, such as a full disk, raises `OSError` with its errno."""
    # safetensors rejects tensors that are not contiguous or that share storage.
    copies = {
        key: tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
        for key, tensor in tensors.items()
    }
    try:
        safetensors.torch.save_file(copies, file)
    except safetensors.SafetensorError as error:
        match = re.search(r"\(os error (\d+)\)", str(error))
        if match is None:
            raise
        error_number = int(match[1])
        raise OSError(error_number, os.strerror(error_number), str(file)) from error


def _build_unpruned_network(metadata: ModelMetadata, factory: str | None, directory: Path) -> nn.Module:
    if metadata.arch != FACTORY_ARCH:
        return create_model(
            metadata.arch,
            metadata.classes,
            metadata.image_size,
            metadata.width,
            transformers_config=metadata.transformers_config,
        ).network
    if not factory:
        raise InputError(f"{directory}: a factory function built this network. Set `factory` to load it.")
    return call_factory(factory, len(metadata.classes))


def _resize_modules(network: nn.Module, module_dimensions: ModuleDimensions, state_dict: StateDict) -> None:
    """Set the dimensions of each pruned module, and reallocate its tensors to the shapes in `state_dict`."""
    for module_name, dimensions in module_dimensions.items():
        module = network.get_submodule(module_name)
        for name, size in dimensions.items():
            setattr(module, name, size)
        parameters = module.named_parameters(prefix=module_name, recurse=False)
        buffers = module.named_buffers(prefix=module_name, recurse=False)
        for key, tensor in (*parameters, *buffers):
            if key in state_dict:
                tensor.data = tensor.new_empty(state_dict[key].shape)
    patch_pruned_attention(network)
