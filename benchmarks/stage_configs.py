"""Resolve stage configs as a run does, for the benchmark scripts that call stages directly."""

from typing import Any

from plantcompress.pipeline.config_resolution import resolve_config
from plantcompress.pipeline.graph import plan_recipe
from plantcompress.recipe.config import StageConfig
from plantcompress.recipe.loader import join_recipes
from plantcompress.recipe.yaml_parser import attach_location


def resolve_stage_config[ConfigT: StageConfig](
    stages: list[dict[str, Any]], config_type: type[ConfigT], train_count: int
) -> ConfigT:
    """Return the config of the last of a recipe's `stages`, for a training split of `train_count` images."""
    document = attach_location({"name": "benchmark", "stages": stages}, location="benchmark")
    recipe = join_recipes([document], data=None, overrides={})
    config = resolve_config(plan_recipe(recipe)[-1], recipe.spec, train_count)
    if not isinstance(config, config_type):
        raise TypeError(f"The last stage has a {type(config).__name__}, not a {config_type.__name__}.")
    return config
