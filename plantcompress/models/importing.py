"""Create models from published weights and from users' checkpoints."""

from dataclasses import dataclass, replace
from pathlib import Path

from torch import nn

from plantcompress.errors import InputError
from plantcompress.formats.model_metadata import format_licence
from plantcompress.models.architectures.transformers_networks import (
    convert_saved_keys,
    download_transformers_checkpoint,
    is_transformers_network,
    sanitize_config,
)
from plantcompress.models.builder import create_model, validate_forward_pass
from plantcompress.models.checkpoint_file import Checkpoint, read_checkpoint
from plantcompress.models.checkpoints import load_encoder_weights, load_trained_weights
from plantcompress.models.head import find_head, find_output_layers
from plantcompress.models.model import Model
from plantcompress.models.registry import get_architecture, is_hub_id, is_transformers_arch
from plantcompress.models.weight_sources import (
    TransformersCheckpoint,
    find_owning_model_directory,
    find_transformers_checkpoint,
)
from plantcompress.recipe.config import NetworkConfig

# With few classes, the default initialization of some heads gives logits so large that the first gradients
# destroy the pretrained features.
NEW_HEAD_WEIGHT_STD = 1e-3


@dataclass(frozen=True)
class WeightsSource:
    """A local checkpoint and the architecture that it is for. `arch` is None if a factory builds it."""

    arch: str | None
    path: Path
    transformers: TransformersCheckpoint | None
    hub_revision: str | None = None


def resolve_weights_source(arch: str | None, weights: str | None) -> WeightsSource:
    """Locate the checkpoint: `weights`, or else the hub repository `arch`, which is downloaded."""
    hub_revision = None
    if weights:
        path = Path(weights)
    else:
        hub_file = download_transformers_checkpoint(str(arch))
        path = hub_file.path
        hub_revision = hub_file.source
    transformers = find_transformers_checkpoint(path)
    if transformers is None and arch and is_transformers_arch(arch):
        raise InputError(
            f"{weights or arch}: not a transformers model, which has a config.json with a `model_type`. "
            'For a timm model, set `arch` to its name without "timm/".'
        )
    if transformers is None and path.is_dir():
        raise InputError(
            f"{path}: `weights` must be a file or a transformers directory here. "
            "Open a model directory with a `load` stage, and name that stage in `from`."
        )
    if transformers is not None and (arch is None or is_hub_id(arch)):
        arch = transformers.arch
    return WeightsSource(arch, path, transformers, hub_revision)


def create_source_model(
    source: WeightsSource, classes: list[str], image_size: int, width: float | None
) -> Model:
    """Build the network of `source` with random weights, and with the source's normalization and licences."""
    arch = str(source.arch)
    if source.transformers is None or not is_transformers_arch(arch):
        model = create_model(arch, classes, image_size, width)
    else:
        config = sanitize_config(source.transformers.config)
        model = create_model(arch, classes, image_size, transformers_config=config)
        normalization = source.transformers.normalization or get_architecture(arch).normalization
        model = model.update(mean=normalization.mean, std=normalization.std)
    return model.update(licences=_list_licences(source), hub_revision=source.hub_revision)


def create_initial_model(config: NetworkConfig, classes: list[str]) -> Model:
    """Build the model that training starts from: random, or with pretrained weights and a new head."""
    arch = str(config.arch)
    source = None
    if config.weights or is_hub_id(arch):
        source = resolve_weights_source(arch, config.weights)
        model = create_source_model(source, classes, config.image_size, config.width)
    else:
        model = create_model(arch, classes, config.image_size, config.width, bool(config.pretrained))
    validate_forward_pass(model)
    if not config.pretrained and not config.weights:
        return model.update(licences=[])

    example_input = model.create_example_input()
    head_name = find_head(model.network, example_input)
    head_names = [head_name] if head_name else find_output_layers(model.network, example_input)
    for head in map(model.network.get_submodule, head_names):
        if isinstance(head, nn.Linear):
            nn.init.normal_(head.weight, std=NEW_HEAD_WEIGHT_STD)
    if source is not None:
        checkpoint = _convert_checkpoint(read_checkpoint(source.path), model.network)
        load_encoder_weights(model.network, checkpoint, tuple(head_names))
    return model


def load_checkpoint(model: Model, checkpoint: Checkpoint) -> Model:
    """Load all of `checkpoint`, the head included, into `model`."""
    return load_trained_weights(model, _convert_checkpoint(checkpoint, model.network))


def _convert_checkpoint(checkpoint: Checkpoint, network: nn.Module) -> Checkpoint:
    """Rename the keys of `checkpoint` if `network` is a transformers model that does not have them."""
    if not is_transformers_network(network) or checkpoint.state_dict.keys() == network.state_dict().keys():
        return checkpoint
    return replace(checkpoint, state_dict=convert_saved_keys(checkpoint.state_dict, network, checkpoint.file))


def _list_licences(source: WeightsSource) -> list[str]:
    """Return the licences that may bind the checkpoint: its run's, or those of the published weights."""
    model_directory = find_owning_model_directory(source.path)
    if model_directory is not None:
        return model_directory.read_metadata().licences
    if source.hub_revision:
        return [format_licence(source.hub_revision.partition("@")[0], None)]
    entry = get_architecture(str(source.arch))
    has_published_weights = entry.has_weights or source.transformers is not None
    return [format_licence(entry.name, entry.licence)] if has_published_weights else []
