"""Expand a recipe into its graph of models, and validate the graph before any stage runs."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from plantcompress.cache import compute_digest
from plantcompress.errors import InputError, suggest_match
from plantcompress.formats.report import CONTROL_SUFFIX
from plantcompress.models.registry import (
    find_architecture,
    is_hub_id,
    list_architectures,
    list_width_architectures,
)
from plantcompress.models.weight_sources import find_transformers_arch
from plantcompress.recipe.external_paths import get_home_directory
from plantcompress.recipe.loader import Recipe, StageDefinition
from plantcompress.recipe.schema import (
    DistillSpec,
    LoadSpec,
    NetworkSpec,
    PretrainSpec,
    QuantizeSpec,
    StageSpec,
    TeacherSpec,
    TrainingSpec,
    TrainSpec,
    get_spec_fields,
    sanitize_name,
)
from plantcompress.recipe.stage_table import STAGES
from plantcompress.recipe.unused_keys import check_unused_keys
from plantcompress.recipe.yaml_parser import SourceMappedDict, validate_spec

MAX_MODEL_COUNT = 1000
MAX_NAME_BYTES = 200
UNSWEEPABLE_KEYS = ("name", "sweep")

Branch = dict[tuple[str, str], Any]
"""The swept values of a model and of its dependencies, by stage name and key."""


@dataclass(frozen=True)
class Node:
    """One model of a recipe. `control` is the same student trained without a teacher."""

    name: str
    kind: str
    definition: StageDefinition
    spec: StageSpec
    branch: Branch
    parent: Node | None = None
    teacher: Node | None = None
    control: Node | None = None

    @property
    def is_control(self) -> bool:
        return self.name.endswith(CONTROL_SUFFIX)

    @property
    def dependencies(self) -> list[Node]:
        """The nodes that must be built before this one."""
        return [node for node in (self.parent, self.teacher) if node is not None]

    @property
    def root(self) -> Node:
        """The first ancestor, which creates or loads the network."""
        return self.parent.root if self.parent else self

    def summarize(self) -> dict[str, str | None]:
        """Return the name, stage kind and edges, under the field names of `report.json`."""
        return {
            "name": self.name,
            "stage": self.kind,
            "parent": self.parent.name if self.parent else None,
            "teacher": self.teacher.name if self.teacher else None,
        }


def plan_recipe(recipe: Recipe) -> list[Node]:
    """Return a node for each branch of each stage, in topological order."""
    # Keys are casefolded because node names become directory names on case-insensitive file systems.
    nodes_by_name: dict[str, Node] = {}
    previous_stage_name = None
    for stage in recipe.stages:
        earlier_nodes = list(nodes_by_name.values())
        for sweep_point in _expand_sweep(stage):
            for node in _create_nodes(stage, sweep_point, previous_stage_name, earlier_nodes):
                _register_node(node, nodes_by_name)
        check_unused_keys(stage, [node.spec for node in nodes_by_name.values() if node.definition is stage])
        previous_stage_name = stage.name

    nodes = list(nodes_by_name.values())
    check = recipe.spec.check
    if check and check.model:
        select_nodes(nodes, check.model, recipe.document.get_location("check", "model"))
    return nodes


def select_nodes(nodes: Sequence[Node], name: str, source_location: str) -> list[Node]:
    """Return the branches of the stage `name` without their controls, or the one node called `name`."""
    matches = [node for node in nodes if node.definition.name == name and not node.is_control]
    if not matches:
        matches = [node for node in nodes if node.name == name]
    if not matches:
        known_names = [node.definition.name for node in nodes] + [node.name for node in nodes]
        suggestion = suggest_match(name, dict.fromkeys(known_names))
        raise InputError(f'{source_location}: no earlier stage or model is named "{name}". {suggestion}')
    return matches


def select_required_nodes(nodes: list[Node], name: str | None) -> list[Node]:
    """Return the nodes that `--only name` builds: the matches, their controls and their dependencies."""
    if name is None:
        return nodes
    matches = select_nodes(nodes, name, "--only")
    required_names = {node.name for node in matches}
    required_names |= {node.control.name for node in matches if node.control}
    for node in reversed(nodes):
        if node.name in required_names:
            required_names |= {dependency.name for dependency in node.dependencies}
    return [node for node in nodes if node.name in required_names]


def _register_node(node: Node, nodes_by_name: dict[str, Node]) -> None:
    """Add `node` and its control to `nodes_by_name`. Several branches may share one control."""
    if node.name.casefold() in nodes_by_name:
        location = node.definition.values.get_location("sweep")
        raise InputError(f'{location}: `sweep` produces the duplicate model name "{node.name}".')
    nodes_by_name[node.name.casefold()] = node
    if node.control:
        nodes_by_name.setdefault(node.control.name.casefold(), node.control)
    _check_model_count(len(nodes_by_name), node.definition)


def _check_model_count(model_count: int, stage: StageDefinition) -> None:
    if model_count > MAX_MODEL_COUNT:
        raise InputError(
            f"{stage.values.get_location('sweep')}: `sweep` exceeds the limit of "
            f"{MAX_MODEL_COUNT:,} models in a recipe. Sweep over fewer values."
        )


def _expand_sweep(stage: StageDefinition) -> list[dict[str, Any]]:
    """Return the values of each point of the stage's sweep; one empty point if it has no sweep."""
    # The other keys are validated for each point, after the swept values have been applied.
    unswept_values = SourceMappedDict(stage.values.location)
    for key in UNSWEEPABLE_KEYS:
        unswept_values.set_value(key, stage.values.get(key), stage.values.get_location(key))
    sweep = validate_spec(StageSpec, unswept_values, f'stage "{stage.name}"').sweep
    if sweep is None:
        return [{}]

    if isinstance(sweep, dict):
        _check_model_count(math.prod(len(values) for values in sweep.values()), stage)
        points = [dict(zip(sweep, values, strict=True)) for values in itertools.product(*sweep.values())]
    else:
        points = sweep

    location = stage.values.get_location("sweep")
    if not points:
        raise InputError(f'{location}: `sweep` of stage "{stage.name}" has no values.')
    if any(key in UNSWEEPABLE_KEYS for point in points for key in point):
        raise InputError(
            f"{location}: `name` and `sweep` cannot be swept. Branch names are derived from the swept values."
        )
    return points


def _create_nodes(
    stage: StageDefinition,
    sweep_point: dict[str, Any],
    previous_stage_name: str | None,
    earlier_nodes: list[Node],
) -> list[Node]:
    """Return a node at `sweep_point` for each pair of parent and teacher whose branches agree."""
    values = stage.values.merge(SourceMappedDict(stage.values.location))
    for key, value in sweep_point.items():
        values.set_value(key, value, stage.values.get_location("sweep", key))
    values.pop("sweep", None)
    spec = validate_spec(STAGES[stage.kind].spec, values, f'stage "{stage.name}"')

    def select_inputs(key: str, name: str | None, is_required: bool) -> Sequence[Node | None]:
        if not name and is_required:
            name = previous_stage_name
            if not name:
                raise InputError(
                    f"{values.location}: `{stage.kind}` requires an earlier stage. "
                    "Start the recipe with `train` or `load`."
                )
        return select_nodes(earlier_nodes, name, values.get_location(key)) if name else [None]

    parent_name = spec.parent if isinstance(spec, TrainingSpec) else None
    teacher_name = spec.teacher if isinstance(spec, TeacherSpec | PretrainSpec) else None
    can_create_network = isinstance(spec, LoadSpec | NetworkSpec)
    parents = select_inputs("from", parent_name, is_required=not can_create_network)
    teachers = select_inputs("teacher", teacher_name, is_required=isinstance(spec, DistillSpec))
    if isinstance(spec, LoadSpec | NetworkSpec):
        _validate_network_keys(spec, values, stage.name)

    stage_branch = {(stage.name, key): value for key, value in sweep_point.items()}
    nodes: list[Node] = []
    for parent, teacher in itertools.product(parents, teachers):
        if parent and teacher and _has_conflict(parent.branch, teacher.branch):
            continue
        node = _create_node(stage, spec, stage_branch, parent=parent, teacher=teacher)
        # A stage that ignores its teacher yields the same node for each branch of that teacher.
        if not nodes or nodes[-1].name != node.name:
            nodes.append(node)
        _check_model_count(len(nodes), stage)
    if not nodes:
        raise InputError(
            f'{values.location}: `from` and `teacher` of stage "{stage.name}" have no sweep branch in common.'
        )
    return nodes


def _has_conflict(first: Branch, second: Branch) -> bool:
    return any(first[key] != second[key] for key in first.keys() & second.keys())


def _uses_teacher(spec: StageSpec) -> bool:
    if isinstance(spec, QuantizeSpec):
        return spec.method == "qat"
    return isinstance(spec, TeacherSpec)


def _create_node(
    stage: StageDefinition, spec: StageSpec, stage_branch: Branch, parent: Node | None, teacher: Node | None
) -> Node:
    parent_branch = parent.branch if parent else {}
    control = None
    if isinstance(spec, DistillSpec) and spec.control:
        control = _create_control_node(stage, spec, parent_branch | stage_branch, parent)

    if not isinstance(spec, PretrainSpec):
        teacher = (teacher or parent) if _uses_teacher(spec) else None
    teacher_branch = teacher.branch if teacher else {}
    branch = parent_branch | teacher_branch | stage_branch
    return Node(
        name=_format_node_name(stage.name, branch),
        kind=stage.kind,
        definition=stage,
        spec=spec,
        branch=branch,
        parent=parent,
        teacher=teacher,
        control=control,
    )


def _create_control_node(
    stage: StageDefinition, spec: DistillSpec, branch: Branch, parent: Node | None
) -> Node:
    """Return the student without its distillation keys. Branches that differ only in those share it."""
    train_keys = get_spec_fields(TrainSpec)
    control_branch = {
        (stage_name, key): value
        for (stage_name, key), value in branch.items()
        if stage_name != stage.name or key in train_keys
    }
    train_values = spec.model_dump(by_alias=True, include=set(TrainSpec.model_fields))
    return Node(
        name=_format_node_name(stage.name, control_branch) + CONTROL_SUFFIX,
        kind=stage.kind,
        definition=stage,
        spec=TrainSpec.model_validate(train_values),
        branch=control_branch,
        parent=parent,
    )


def _format_node_name(stage_name: str, branch: Branch) -> str:
    """Return `STAGE--KEY-VALUE--...`, or `STAGE--HASH` if that exceeds `MAX_NAME_BYTES`."""
    suffixes = [f"{key}-{_format_slug(value)}" for (_, key), value in branch.items()]
    name = "--".join([stage_name, *suffixes])
    if len(name.encode()) > MAX_NAME_BYTES:
        return f"{stage_name}--{compute_digest(name)[:12]}"
    return name


def _format_slug(value: object) -> str:
    text = str(value)
    if isinstance(value, bool) or value is None:
        text = text.lower()
    path = Path(text)
    if path.is_absolute():
        # The name of the home directory is the user's, which a run directory must not contain.
        text = path.name if path.parent == get_home_directory() else "-".join(path.parts[-2:])
    return sanitize_name(text)


def _validate_network_keys(spec: LoadSpec | NetworkSpec, values: SourceMappedDict, stage_name: str) -> None:
    """Check the constraints between the keys that select a network, which no single field can express."""

    def create_error(key: str, problem: str) -> InputError:
        return InputError(f'{values.get_location(key)}: stage "{stage_name}" {problem}')

    if isinstance(spec, LoadSpec):
        if not spec.weights and not is_hub_id(spec.arch or ""):
            raise create_error("weights", "requires `weights`: a state dict or a model directory.")
        if spec.factory and not spec.factory.rpartition(":")[2].isidentifier():
            raise create_error("factory", f'has `factory` "{spec.factory}"; the format is file.py:function.')
    elif spec.parent:
        if spec.weights:
            raise create_error("weights", "sets both `from` and `weights`. Remove one of them.")
    elif not spec.arch and not find_transformers_arch(spec.weights):
        raise create_error("arch", "requires `arch`, such as leafnet2-s, or `from`.")

    if not spec.arch:
        return
    architecture = find_architecture(spec.arch)
    if architecture is None:
        suggestion = suggest_match(spec.arch, list_architectures())
        raise create_error("arch", f'has an unknown `arch` "{spec.arch}". {suggestion}')
    if spec.width and not architecture.accepts_width:
        raise create_error(
            "width", f"sets `width`, which only {', '.join(list_width_architectures())} accept."
        )
    needs_download = isinstance(spec, NetworkSpec) and spec.pretrained and not spec.weights
    if needs_download and not architecture.has_weights:
        raise create_error(
            "pretrained", f'sets `pretrained`, but "{spec.arch}" has no published weights. Remove the key.'
        )
