"""Create a model from an architecture name, and validate that a model runs."""

import pkgutil
from http.client import HTTPException
from typing import Any
from urllib.error import URLError

import torch

from plantcompress.errors import InputError, WeightsDownloadError, get_first_line
from plantcompress.formats.model_metadata import ModelMetadata, format_licence
from plantcompress.models.hub import OFFLINE_FIX, download_hub_file
from plantcompress.models.model import Model, count_parameters
from plantcompress.models.registry import BUILDER_PACKAGE, BuildConfig, get_architecture

MAX_PARAMETER_COUNT = 2_000_000_000


def create_model(
    arch: str,
    classes: list[str],
    image_size: int,
    width: float | None = None,
    pretrained: bool = False,
    transformers_config: dict[str, Any] | None = None,
) -> Model:
    """Build the architecture `arch` in eval mode, with one output for each of `classes`.

    Args:
        image_size: The height and width of the input, in pixels.
        width: The channel multiplier, for an architecture that accepts one. None means 1.
        pretrained: Whether to download and load the published weights. The head is always new.
        transformers_config: The `config.json` of a `transformers:` architecture.
    """
    entry = get_architecture(arch)
    build_network = pkgutil.resolve_name(f"{BUILDER_PACKAGE}.{entry.builder}")
    hub_file = None
    if pretrained and entry.hub_repository:
        hub_file = download_hub_file(entry.hub_repository, entry.hub_filenames)
    config = BuildConfig(
        entry=entry,
        class_count=len(classes),
        image_size=image_size,
        width=width or 1.0,
        pretrained=pretrained,
        hub_file=hub_file,
        transformers_config=transformers_config,
    )
    try:
        network = build_network(config)
    except InputError:
        raise
    except (URLError, HTTPException, ConnectionError, TimeoutError) as error:
        raise WeightsDownloadError(
            f'Cannot download the pretrained weights of "{arch}" from its publisher\'s URL: '
            f"{get_first_line(error)}. Check the network and HTTPS_PROXY. {OFFLINE_FIX}"
        ) from None
    except Exception as error:  # A library's constructor can raise any exception.
        raise InputError(
            f'Cannot build "{arch}" with image_size {image_size}: {get_first_line(error)}'
        ) from None
    metadata = ModelMetadata(
        arch=arch,
        transformers_config=transformers_config,
        hub_revision=hub_file.source if hub_file else None,
        width=width,
        image_size=image_size,
        mean=entry.normalization.mean,
        std=entry.normalization.std,
        classes=classes,
        licences=[format_licence(arch, entry.licence)] if pretrained else [],
    )
    return Model(network.eval(), metadata)


def create_reference_model(arch: str, image_size: int | None = None) -> Model:
    """Build `arch` with random weights, at the input size and class count of its published costs."""
    entry = get_architecture(arch)
    classes = [str(index) for index in range(entry.default_class_count)]
    model = create_model(arch, classes, image_size or entry.default_image_size)
    # The exporter would fold or deduplicate constant initial values, which it cannot do with trained ones.
    with torch.no_grad():
        for parameter in model.network.parameters():
            parameter.add_(1e-3 * torch.randn_like(parameter))
    validate_forward_pass(model)
    return model


def validate_forward_pass(model: Model) -> None:
    """Raise `InputError` unless the network is small enough to export and returns one logit per class."""
    metadata = model.metadata
    parameter_count = count_parameters(model)
    if parameter_count > MAX_PARAMETER_COUNT:
        raise InputError(
            f'"{metadata.arch}" has {parameter_count:,} parameters; '
            f"the limit for one ONNX file is {MAX_PARAMETER_COUNT:,}."
        )
    example_input = model.create_example_input()
    try:
        with torch.no_grad():
            output_shape = tuple(model.network.eval()(example_input).shape)
    except (RuntimeError, AssertionError, ValueError, AttributeError, TypeError) as error:
        raise InputError(
            f'"{metadata.arch}" cannot run with image_size {metadata.image_size}: {get_first_line(error)}'
        ) from None
    if output_shape != (len(example_input), len(metadata.classes)):
        raise InputError(
            f'"{metadata.arch}" has {output_shape[-1]} outputs, but there are {len(metadata.classes)} '
            "classes. Set `classes` to the network's class names, in output order."
        )
