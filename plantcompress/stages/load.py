"""The `load` stage."""

from pathlib import Path

from plantcompress.data.model_classes import match_class_spelling, read_class_file
from plantcompress.errors import InputError, suggest_match
from plantcompress.formats.model_metadata import ModelMetadata
from plantcompress.formats.report import StageRecord
from plantcompress.models.builder import validate_forward_pass
from plantcompress.models.checkpoint_file import Checkpoint, read_checkpoint
from plantcompress.models.factory import call_factory, hash_factory
from plantcompress.models.importing import (
    WeightsSource,
    create_source_model,
    load_checkpoint,
    resolve_weights_source,
)
from plantcompress.models.model import Model
from plantcompress.models.registry import FACTORY_ARCH, IMAGENET_NORMALIZATION
from plantcompress.models.serialization import load_model
from plantcompress.models.weight_sources import find_owning_model_directory, is_model_directory
from plantcompress.recipe.config import LoadConfig
from plantcompress.stages.context import StageContext, StageOutput
from plantcompress.stages.load_checks import (
    check_above_chance,
    check_class_order,
    list_crop_notes,
    select_head_activation,
)


def run_load_stage(config: LoadConfig, context: StageContext) -> StageOutput:
    """Load a model directory or a checkpoint. Reject it if its classes are permuted or it is near chance."""
    dataset = context.dataset
    source_name = str(config.weights or config.arch)
    source = None
    if config.weights and is_model_directory(Path(config.weights)):
        model = load_model(Path(config.weights), config.factory)
    else:
        source = resolve_weights_source(config.arch, config.weights)
        model = _load_source(source, config, context)
    model = _override_metadata(model, config)
    _check_shared_classes(model, dataset.classes, source_name)
    validate_forward_pass(model)

    notes = []
    head = model.metadata.custom_head
    if source is not None and head is not None and head.hidden_widths:
        model, note = select_head_activation(model, dataset)
        notes.append(note)
    exported = context.export_and_validate(model, config)
    check_class_order(model, exported, dataset, source_name)
    check_above_chance(model, exported, dataset, source_name)
    if source is not None or config.center_crop:
        notes += list_crop_notes(exported, dataset, _get_crop_fraction(config, source))
    return StageOutput(model, StageRecord(notes=notes), exported)


def _load_source(source: WeightsSource, config: LoadConfig, context: StageContext) -> Model:
    """Build the network, with `factory` if that is set, and load the checkpoint of `source` into it."""
    checkpoint = read_checkpoint(source.path)
    classes = _read_given_classes(config) or _find_stored_classes(checkpoint, context.dataset.classes)
    classes = match_class_spelling(classes or context.dataset.classes, context.dataset.classes)
    if len(set(classes)) < len(classes):
        duplicate = max(classes, key=classes.count)
        raise InputError(f'{context.name}: `classes` contains "{duplicate}" more than once.')
    if not config.factory:
        return load_checkpoint(
            create_source_model(source, classes, config.image_size, config.width), checkpoint
        )
    metadata = ModelMetadata(
        arch=FACTORY_ARCH,
        image_size=config.image_size,
        mean=IMAGENET_NORMALIZATION.mean,
        std=IMAGENET_NORMALIZATION.std,
        classes=classes,
    )
    return load_checkpoint(Model(call_factory(config.factory, len(classes)), metadata), checkpoint)


def _read_given_classes(config: LoadConfig) -> list[str]:
    """Return the class names of the key `classes`, which is a list or a file; none if it is not set."""
    if isinstance(config.classes, str) and config.classes:
        return read_class_file(Path(config.classes))
    return list(config.classes or [])


def _find_stored_classes(checkpoint: Checkpoint, data_classes: list[str]) -> list[str]:
    """Return the stored list of class names that fits a tensor and shares the most classes with the data."""
    model_directory = find_owning_model_directory(checkpoint.file)
    if model_directory is not None:
        return model_directory.read_metadata().classes
    output_counts = {len(tensor) for tensor in checkpoint.state_dict.values() if tensor.dim() > 1}
    candidates = [names for names in checkpoint.class_lists if len(set(names)) in output_counts]
    shared_counts = [
        len(set(match_class_spelling(names, data_classes)) & set(data_classes)) for names in candidates
    ]
    if not any(shared_counts):
        return []
    return candidates[shared_counts.index(max(shared_counts))]


def _check_shared_classes(model: Model, data_classes: list[str], source_name: str) -> None:
    if set(model.metadata.classes).isdisjoint(data_classes):
        suggestion = suggest_match(data_classes[0], model.metadata.classes)
        raise InputError(
            f'{source_name}: the model has none of the data\'s classes, such as "{data_classes[0]}". '
            f"Check `classes`, or rename the data's with `data.class_names`. {suggestion}"
        )


def _override_metadata(model: Model, config: LoadConfig) -> Model:
    """Apply the input size, normalization and factory digest of `config` to the model's metadata."""
    metadata = model.metadata
    return model.update(
        image_size=config.image_size,
        mean=config.mean or metadata.mean,
        std=config.std or metadata.std,
        factory_digest=hash_factory(config.factory) if config.factory else metadata.factory_digest,
    )


def _get_crop_fraction(config: LoadConfig, source: WeightsSource | None) -> float | None:
    """Return the fraction of an image's shorter side that the model's training kept, if that is known."""
    if config.resize or config.center_crop:
        crop_size = config.center_crop or config.image_size
        return min(crop_size / (config.resize or crop_size), 1)
    return source.transformers.crop_fraction if source and source.transformers else None
