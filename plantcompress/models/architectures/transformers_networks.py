"""Image classifiers of the transformers library, an optional dependency.

Only the library's own classes are built: a repository's code and kernels are never run.
"""

import inspect
import io
import sys
from contextlib import redirect_stderr, suppress
from pathlib import Path
from typing import Any

from torch import nn

from plantcompress.errors import InputError, get_first_line, import_extra
from plantcompress.models.checkpoint_file import StateDict
from plantcompress.models.head import add_logits_hook
from plantcompress.models.hub import HubFile, MissingHubFileError, download_hub_file
from plantcompress.models.registry import BuildConfig
from plantcompress.models.weight_sources import (
    CONFIG_NAME,
    PROCESSOR_NAME,
    TRANSFORMERS_WEIGHTS_NAMES,
    list_tensor_files,
)

# These select code to download and run, or hold labels and paths that `model.json` must not repeat.
OMITTED_CONFIG_KEYS = (
    "auto_map",
    "attn_implementation",
    "experts_implementation",
    "quantization_config",
    "id2label",
    "label2id",
    "num_labels",
    "name_or_path",
    "dtype",
    "torch_dtype",
)


def download_transformers_checkpoint(source: str) -> HubFile:
    """Download the config, processor and weights of `REPOSITORY[@REVISION]`. Return the weights file."""
    import_extra("transformers", "transformers")
    source = download_hub_file(source, [CONFIG_NAME]).source
    with suppress(MissingHubFileError):
        download_hub_file(source, [PROCESSOR_NAME])
    weights_file = download_hub_file(source, TRANSFORMERS_WEIGHTS_NAMES)
    for file in list_tensor_files(weights_file.path):
        download_hub_file(source, [file.name])
    return weights_file


def sanitize_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return `config` without private keys and `OMITTED_CONFIG_KEYS`, at any depth."""
    return {
        key: sanitize_config(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not key.startswith("_") and key not in OMITTED_CONFIG_KEYS
    }


def build_transformers_network(config: BuildConfig) -> nn.Module:
    """Build the classifier of `config.transformers_config`, with random weights."""
    if config.transformers_config is None:
        raise InputError(f'"{config.entry.name}" requires `weights`: a directory from `save_pretrained`.')
    transformers = import_extra("transformers", "transformers")
    values = sanitize_config(config.transformers_config)
    model_type = values.pop("model_type", None)
    classifier_names = transformers.models.auto.modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES
    if model_type not in classifier_names or model_type == "timm_wrapper":
        raise InputError(f'transformers has no image classifier for `model_type` "{model_type}".')
    library_config = transformers.AutoConfig.for_model(model_type, **values, num_labels=config.class_count)
    network = transformers.AutoModelForImageClassification.from_config(
        library_config, trust_remote_code=False, attn_implementation="eager"
    )
    if "interpolate_pos_encoding" in inspect.signature(network.forward).parameters:
        network.register_forward_pre_hook(_enable_position_interpolation, with_kwargs=True)
    return add_logits_hook(network)


def is_transformers_network(network: nn.Module) -> bool:
    """Return whether `network` is a transformers model, without importing the library."""
    return "transformers" in sys.modules and isinstance(network, sys.modules["transformers"].PreTrainedModel)


def convert_saved_keys(state_dict: StateDict, network: Any, file: Path) -> StateDict:
    """Rename the keys that `save_pretrained` wrote to those of the transformers model `network`.

    Tensors that `state_dict` lacks, or has in another shape, are absent from the result. A `state_dict`
    that has none of them, such as one with a trainer's prefix, is returned unchanged.
    """
    try:
        with redirect_stderr(io.StringIO()):  # transformers prints a progress bar and a table of keys.
            loaded_network, loading_info = type(network).from_pretrained(
                None,
                config=network.config,
                state_dict=state_dict,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
    except (RuntimeError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{file}: transformers cannot load these weights: {get_first_line(error)}") from None
    absent_keys = {*loading_info["missing_keys"], *(key for key, *_ in loading_info["mismatched_keys"])}
    tensors = {key: tensor for key, tensor in loaded_network.state_dict().items() if key not in absent_keys}
    return tensors or state_dict


def _enable_position_interpolation(
    _network: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Let a vision transformer run at another `image_size` than its config's."""
    return arguments, keywords | {"interpolate_pos_encoding": True}
