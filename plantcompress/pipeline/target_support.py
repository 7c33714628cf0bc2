"""Refuse, before any training, a recipe whose target cannot run the networks that it prunes or quantizes."""

from collections.abc import Mapping, Sequence
from functools import partial

from plantcompress.cache import compute_digest, get_or_compute_text, hash_source_code
from plantcompress.console import log_warning
from plantcompress.data.dataset import Dataset
from plantcompress.errors import InputError
from plantcompress.evaluation.backends.base import create_backend
from plantcompress.pipeline.builder import MODEL_LIBRARIES, MODEL_SOURCE_MODULES, build_node
from plantcompress.pipeline.cached_model import CachedModel
from plantcompress.pipeline.graph import Node
from plantcompress.recipe.config import NetworkConfig, PruneConfig, QuantizeConfig, StageConfig
from plantcompress.targets import TARGETS


def check_target_support(
    target_name: str, nodes: Sequence[Node], configs: Mapping[str, StageConfig], dataset: Dataset
) -> None:
    """Raise `InputError`, which names the stage and the layer, unless the target can run each of `nodes`."""
    target = TARGETS[target_name]
    if not target.is_full_integer:
        return
    if not any(isinstance(config, QuantizeConfig) for config in configs.values()):
        log_warning(f'The target "{target_name}" needs a `quantize` stage; all results describe ONNX files.')
    roots: dict[str, Node] = {}
    for node in nodes:
        config = configs[node.name]
        if isinstance(config, PruneConfig | QuantizeConfig):
            roots[node.root.name] = node.root
        if isinstance(config, QuantizeConfig) and config.method == "weights":
            raise InputError(
                f"{node.definition.values.get_location('method')}: `method: weights` keeps float arithmetic, "
                f'but the target "{target_name}" computes in int8. Use auto, ptq or qat.'
            )
    if roots:
        create_backend(target)  # Checks that the target's extra is installed.
    for root in roots.values():
        _check_root(root, configs[root.name], target_name, dataset)


def _check_root(root: Node, config: StageConfig, target_name: str, dataset: Dataset) -> None:
    """Check the network that `root` creates. A success is cached, so that a cached run imports no torch."""
    source: NetworkConfig | CachedModel
    if isinstance(config, NetworkConfig):
        source = config
        source_key: object = [config.arch, config.width, config.image_size]
    else:
        # Only a `load` stage knows its network, and it does not train.
        source = build_node(root, config, dataset, built_models={})
        source_key = source.cache_key
    cache_key = compute_digest(
        source_key, target_name, hash_source_code(MODEL_SOURCE_MODULES, MODEL_LIBRARIES)
    )
    try:
        get_or_compute_text(
            "footprint", cache_key, partial(_describe_footprint, source, target_name, dataset)
        )
    except InputError as error:
        raise InputError(f"{root.definition.values.get_location('arch')}: {error}") from None


def _describe_footprint(source: NetworkConfig | CachedModel, target_name: str, dataset: Dataset) -> str:
    from plantcompress.models.builder import create_model, validate_forward_pass
    from plantcompress.models.serialization import load_model
    from plantcompress.stages.footprint import estimate_footprint

    if isinstance(source, CachedModel):
        model = load_model(source.directory.path, source.factory)
    else:
        model = create_model(str(source.arch), dataset.classes, source.image_size, source.width)
        validate_forward_pass(model)
    return repr(estimate_footprint(model, target_name))
