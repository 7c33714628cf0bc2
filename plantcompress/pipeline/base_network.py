"""Find the architecture, input size and initialization that a node inherits or creates."""

from dataclasses import dataclass, replace
from pathlib import Path

from plantcompress.errors import InputError
from plantcompress.formats.run_directory import ModelDirectory
from plantcompress.models.registry import (
    FACTORY_ARCH,
    find_architecture,
    get_architecture,
)
from plantcompress.models.weight_sources import (
    find_transformers_arch,
    find_transformers_checkpoint,
    is_model_directory,
)
from plantcompress.pipeline.graph import Node
from plantcompress.recipe.schema import (
    LoadSpec,
    NetworkSpec,
    PretrainSpec,
    PruneSpec,
    RecipeSpec,
)


@dataclass(frozen=True, kw_only=True)
class BaseNetwork:
    """The network at the root of a node's lineage, and the node's own input size in pixels.

    `from_scratch` is whether the root started from random weights. `is_trained` is whether the node's own
    first weights, those of its parent, have already been trained on labels. `is_loaded` is whether that
    parent is a `load` stage. `is_pruned` is whether the lineage has a `prune` stage.
    """

    arch: str
    image_size: int
    from_scratch: bool
    is_trained: bool = False
    is_loaded: bool = False
    is_pruned: bool = False

    @property
    def is_tiny(self) -> bool:
        architecture = find_architecture(self.arch)
        return architecture is not None and architecture.is_tiny

    @property
    def is_tiny_pretrained(self) -> bool:
        return self.is_tiny and not self.from_scratch

    @property
    def prefers_muon(self) -> bool:
        return self.from_scratch or self.is_tiny_pretrained


def resolve_base_network(node: Node, recipe_spec: RecipeSpec) -> BaseNetwork:
    """Return the architecture and initialization that `node` inherits or creates."""
    spec = node.spec
    if node.parent:
        inherited = resolve_base_network(node.parent, recipe_spec)
        inherited = replace(
            inherited,
            is_trained=not isinstance(node.parent.spec, PretrainSpec),
            is_loaded=isinstance(node.parent.spec, LoadSpec),
            is_pruned=inherited.is_pruned or isinstance(node.parent.spec, PruneSpec),
        )
        if not isinstance(spec, NetworkSpec):
            return inherited
        if spec.arch and spec.arch != inherited.arch:
            raise InputError(
                f'{node.definition.values.get_location("arch")}: `arch` of "{node.name}" is "{spec.arch}", '
                f'but `from` gives it "{inherited.arch}". Remove `arch`.'
            )
        return replace(inherited, image_size=spec.image_size or inherited.image_size)
    if isinstance(spec, LoadSpec):
        return _resolve_loaded_network(node, spec, recipe_spec)
    if isinstance(spec, NetworkSpec):
        arch = str(spec.arch or find_transformers_arch(spec.weights))
        pretrained = get_architecture(arch).has_weights if spec.pretrained is None else spec.pretrained
        return BaseNetwork(
            arch=arch,
            image_size=spec.image_size or recipe_spec.data.image_size,
            from_scratch=not (pretrained or spec.weights),
        )
    raise ValueError(f'Node "{node.name}" has neither a parent nor an architecture.')


def _resolve_loaded_network(node: Node, spec: LoadSpec, recipe_spec: RecipeSpec) -> BaseNetwork:
    values = node.definition.values
    weights_path = Path(str(spec.weights))
    initialization = None
    checkpoint = find_transformers_checkpoint(weights_path)
    if is_model_directory(weights_path):
        if spec.classes:
            raise InputError(
                f"{values.get_location('classes')}: a model directory defines its classes. Remove `classes`."
            )
        metadata = ModelDirectory(weights_path).read_metadata()
        arch = metadata.arch
        initialization = metadata.initialization
        default_image_size = metadata.image_size
    elif not spec.weights:  # `arch` is a hub id.
        arch = str(spec.arch)
        default_image_size = spec.center_crop or get_architecture(arch).default_image_size
    elif checkpoint and not spec.factory:
        arch = spec.arch or checkpoint.arch
        default_image_size = spec.center_crop or checkpoint.image_size or recipe_spec.data.image_size
    elif spec.arch or spec.factory:
        arch = spec.arch or FACTORY_ARCH
        default_image_size = spec.center_crop or recipe_spec.data.image_size
    else:
        raise InputError(f"{values.get_location('weights')}: a state dict requires `arch` or `factory`.")

    if initialization in ("random", "pretrained"):
        from_scratch = initialization == "random"
    else:
        # The architectures that accept `width` have no published weights, so they were trained from scratch.
        architecture = find_architecture(arch)
        from_scratch = architecture is not None and architecture.accepts_width
    return BaseNetwork(arch=arch, image_size=spec.image_size or default_image_size, from_scratch=from_scratch)
