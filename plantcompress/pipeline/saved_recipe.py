"""Render the `recipe.yaml` of a run directory: the recipe with its defaults resolved."""

import io
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from plantcompress.pipeline.graph import Node
from plantcompress.recipe.config import StageConfig, flatten_config
from plantcompress.recipe.loader import Recipe, StageDefinition
from plantcompress.recipe.paths import relativize_recipe_paths
from plantcompress.recipe.schema import RecipeSpec, get_spec_fields
from plantcompress.recipe.stage_table import STAGES
from plantcompress.recipe.unused_keys import list_unused_keys


def render_resolved_recipe(
    recipe: Recipe, nodes: list[Node], configs: Mapping[str, StageConfig], output_directory: Path
) -> str:
    """Return YAML that repeats the run, from `output_directory`, and names no directory outside the project.

    `configs` is keyed by node name.
    """
    stages = []
    for stage in recipe.stages:
        branches = [node for node in nodes if node.definition is stage and not node.is_control]
        branch_configs = [configs[node.name] for node in branches]
        unused_keys = list_unused_keys([node.spec for node in branches])
        given_values = {key: value for key, value in stage.values.items() if key not in unused_keys}
        resolved_values = _select_resolved_values(stage, branch_configs, recipe.spec)
        stages.append({stage.kind: {"name": stage.name} | given_values | resolved_values})

    document = recipe.spec.model_dump(exclude_none=True, exclude={"defaults"}) | {"stages": stages}
    # The JSON round trip converts tuples and subclasses of dict and int to types that YAML can represent.
    document = json.loads(json.dumps(document))
    relativize_recipe_paths(document, output_directory.resolve())
    stream = io.StringIO()
    YAML().dump(document, stream)
    return stream.getvalue()


def _select_resolved_values(
    stage: StageDefinition, branch_configs: list[StageConfig], recipe_spec: RecipeSpec
) -> dict[str, Any]:
    """Return the config values that all branches of `stage` share, in the key order of its spec.

    A key on which the branches differ is omitted, so that a rerun resolves it in the same way.
    """
    first_branch, *other_branches = (flatten_config(config) for config in branch_configs)
    swept_keys = stage.list_swept_keys()
    top_level_values = {"seed": recipe_spec.seed, "image_size": recipe_spec.data.image_size}
    resolved_values = {}
    for key in get_spec_fields(STAGES[stage.kind].spec):
        value = first_branch.get(key)
        if value is None or key in swept_keys:
            continue
        is_shared = all(branch.get(key) == value for branch in other_branches)
        # An inherited value is omitted, so that an edit at the top level still reaches the stage.
        is_inherited = key not in stage.values and value == top_level_values.get(key)
        if is_shared and not is_inherited:
            resolved_values[key] = value
    return resolved_values
