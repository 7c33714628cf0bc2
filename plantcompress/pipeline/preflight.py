"""Check every architecture of a recipe before its first stage runs. A passed check is cached."""

from collections import defaultdict
from functools import partial

from plantcompress.cache import compute_digest, get_or_compute_text, hash_source_code
from plantcompress.console import log_status
from plantcompress.errors import InputError
from plantcompress.models.registry import find_architecture, is_transformers_arch
from plantcompress.pipeline.base_network import resolve_base_network
from plantcompress.pipeline.builder import MODEL_LIBRARIES, MODEL_SOURCE_MODULES
from plantcompress.pipeline.graph import Node
from plantcompress.recipe.schema import RecipeSpec

# Every stage works on the convolutional families of the registry at this input size in pixels, or above.
MIN_UNCHECKED_IMAGE_SIZE = 32


def check_architectures(nodes: list[Node], recipe_spec: RecipeSpec) -> None:
    """Raise `InputError` if the architecture of one of `nodes` cannot run its stage at its image size."""
    nodes_by_network: dict[tuple[str, int], list[Node]] = defaultdict(list)
    for node in nodes:
        network = resolve_base_network(node, recipe_spec)
        if _requires_check(network.arch, network.image_size):
            nodes_by_network[network.arch, network.image_size].append(node)

    for (arch, image_size), network_nodes in nodes_by_network.items():
        stage_kinds = sorted({node.kind for node in network_nodes} & {"prune", "quantize"})
        code_hash = hash_source_code(MODEL_SOURCE_MODULES, MODEL_LIBRARIES)
        cache_key = compute_digest(arch, image_size, stage_kinds, code_hash)
        try:
            get_or_compute_text("preflight", cache_key, partial(_run_check, arch, image_size, stage_kinds))
        except InputError as error:
            raise InputError(f"{network_nodes[0].definition.values.location}: {error}") from None


def _requires_check(arch: str, image_size: int) -> bool:
    """Return False also for factory and transformers networks, which a name alone does not define."""
    entry = find_architecture(arch)
    if entry is None or is_transformers_arch(arch):
        return False
    return not entry.is_convolutional or image_size < MIN_UNCHECKED_IMAGE_SIZE


def _run_check(arch: str, image_size: int, stage_kinds: list[str]) -> str:
    # The check imports torch, which a fully cached run does not need.
    from plantcompress.stages.preflight import check_architecture

    log_status(f"Checking {arch} at {image_size} px...")
    check_architecture(arch, image_size, stage_kinds)
    return "passed"
