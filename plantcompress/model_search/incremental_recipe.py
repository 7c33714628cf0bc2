"""A recipe that builds each stage as it is added."""

from typing import Any

from plantcompress.data.class_balance import compute_balanced_accuracy
from plantcompress.data.dataset import Dataset
from plantcompress.formats.report import ModelResult
from plantcompress.pipeline.builder import build_node
from plantcompress.pipeline.cached_model import CachedModel
from plantcompress.pipeline.config_resolution import resolve_config
from plantcompress.pipeline.graph import Node, plan_recipe
from plantcompress.pipeline.results import collect_results, evaluate_cached_model
from plantcompress.recipe.config import StageConfig, TrainingConfig
from plantcompress.recipe.loader import Recipe, join_recipes
from plantcompress.recipe.yaml_parser import attach_location


class IncrementalRecipe:
    """The stages of a search so far, and their models. `top_level_values` are the recipe's other keys."""

    def __init__(self, top_level_values: dict[str, Any], dataset: Dataset) -> None:
        self.models: dict[str, CachedModel] = {}
        self.dataset = dataset
        self._top_level_values = top_level_values
        self._stages: list[dict[str, dict[str, Any]]] = []

    def to_recipe(self, **top_level_overrides: Any) -> Recipe:
        document = self._top_level_values | {"stages": self._stages} | top_level_overrides
        return join_recipes([attach_location(document, "search")], data=None, overrides={})

    def add_stage(self, kind: str, name: str, values: dict[str, Any]) -> None:
        """Build a stage with the keys `values`. If it raises an exception, it is not added."""
        values = {"name": name} | values
        node, config = self._plan_next_stage(kind, values)
        model = build_node(node, config, self.dataset, self.models)
        # The report needs this evaluation. Caching it now keeps its duration out of the final time reserve.
        evaluate_cached_model(model, self.dataset, {})
        self._stages.append({kind: values})
        self.models[name] = model

    def remove_last_stage(self) -> None:
        (values,) = self._stages.pop().values()
        del self.models[values["name"]]

    def resolve_training_defaults(self, values: dict[str, Any]) -> TrainingConfig:
        """Return the training that a `train` stage with the keys `values` would have."""
        _, config = self._plan_next_stage("train", values)
        training = config.get_training_config()
        if training is None:
            raise TypeError("A train stage has a training config.")
        return training

    def compute_val_score(self, name: str) -> float:
        """Return the validation accuracy of the model `name`, class-balanced on an imbalanced dataset."""
        labels = self.dataset.labels[self.dataset.split_indices["val"]]
        return compute_balanced_accuracy(self.models[name].read_val_correct(), labels, "auto")

    def measure_last_model(self) -> ModelResult:
        results, _ = collect_results(self.models, self.dataset, {})
        return results[-1]

    def _plan_next_stage(self, kind: str, values: dict[str, Any]) -> tuple[Node, StageConfig]:
        recipe = self.to_recipe(stages=[*self._stages, {kind: values}])
        node = plan_recipe(recipe)[-1]
        return node, resolve_config(node, recipe.spec, len(self.dataset.split_indices["train"]))
