"""Run a search, and publish it as an ordinary run."""

import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from plantcompress.data.dataset_loading import open_dataset
from plantcompress.data.image_index import estimate_median_image_size
from plantcompress.data.sources import list_samples
from plantcompress.errors import InputError
from plantcompress.formats.publishing import check_output_directory
from plantcompress.formats.report import Report
from plantcompress.formats.run_directory import ModelDirectory, RunDirectory, find_model_file
from plantcompress.model_search.advice import advise_on_size, advise_on_time, check_above_chance
from plantcompress.model_search.budget import compute_initial_limits
from plantcompress.model_search.incremental_recipe import IncrementalRecipe
from plantcompress.model_search.search_space import Candidate, SearchSpace
from plantcompress.model_search.strategy import (
    FINAL_MODEL_NAME,
    FIRST_MODEL_NAME,
    MAX_EPOCH_MULTIPLIER,
    TRAINED_MODEL_NAME,
    ModelSearch,
    Trial,
)
from plantcompress.models.registry import FACTORY_ARCH
from plantcompress.pipeline.cost_model import estimate_dataset_size
from plantcompress.pipeline.runner import DEFAULT_RUNS_DIRECTORY, run_recipe
from plantcompress.recipe.loader import join_recipes
from plantcompress.recipe.schema import CheckSpec, RecipeSpec
from plantcompress.recipe.yaml_parser import attach_location

RECIPE_NAME = "search"
# The fraction of the time for which students are sized. The rest goes to trials, exports and the report.
STUDENT_TIME_FRACTION = 0.65


def search_model(
    data: str,
    budget: CheckSpec,
    deadline: float,
    *,
    output_directory: Path | None = None,
    initial_model: Path | None = None,
    seed: int = 0,
    target: str | None = None,
    overrides: Mapping[str, object] = {},
) -> Report:
    """Search for the most accurate model of `data` within `budget`, and publish the search as a run.

    `deadline` is a `time.monotonic` value. `initial_model` is a trained model to distill from and to prune.
    `overrides` sets keys of the recipe's `data` block, such as "data.fold".
    """
    output_directory = output_directory or DEFAULT_RUNS_DIRECTORY / RECIPE_NAME
    check_output_directory(output_directory, RECIPE_NAME, RunDirectory.FILE_NAMES)
    spec = _create_recipe_spec(data, seed, target, overrides)
    space = _create_search_space(spec, budget)
    initial_directory = find_model_file(initial_model).absolute().parent if initial_model else None
    initial_candidate = _read_candidate(initial_directory, space) if initial_directory else None

    students = space.select_students(STUDENT_TIME_FRACTION * (deadline - time.monotonic()))
    dataset = open_dataset(spec.data, students[0].image_size)
    top_level_values = spec.model_dump(exclude_defaults=True, exclude={"stages"})
    recipe = IncrementalRecipe(top_level_values, dataset)
    publish = partial(run_recipe, output_directory=output_directory, dataset=dataset)

    search = ModelSearch(recipe, space, budget, deadline)
    search.build_first_model(students[0])
    try:
        search.run_further_trials(students[1:])
        if initial_directory and initial_candidate:
            search.load_initial_model(initial_candidate, initial_directory)
        else:
            search.train_teacher()
        trial = search.select_trial()
        search.train_and_quantize(trial)
    except KeyboardInterrupt:
        publish(recipe.to_recipe(check=_get_check_values(budget, FIRST_MODEL_NAME)))
        raise
    return publish(
        recipe.to_recipe(check=_get_check_values(budget, FINAL_MODEL_NAME)),
        review_report=partial(_add_conclusions, recipe, trial, search.teacher_description),
    )


def _create_recipe_spec(
    data: str, seed: int, target: str | None, overrides: Mapping[str, object]
) -> RecipeSpec:
    """Validate the options as a recipe's top level."""
    for key in overrides:
        if not key.startswith("data."):
            raise InputError(f"--set {key}: search chooses its stages, and takes only data.KEY=VALUE.")
    document: dict[str, Any] = {"name": RECIPE_NAME, "seed": seed, "stages": ["train"]}
    if target:
        document["target"] = target
    return join_recipes([attach_location(document, "search")], data, overrides).spec


def _create_search_space(spec: RecipeSpec, budget: CheckSpec) -> SearchSpace:
    samples = list_samples(spec.data)
    max_image_size = estimate_median_image_size([sample.path for sample in samples])
    if "image_size" in spec.data.model_fields_set:
        max_image_size = spec.data.image_size
    return SearchSpace(
        dataset_size=estimate_dataset_size(samples),
        source_image_size=max_image_size,
        limits=compute_initial_limits(budget),
        target=spec.target,
    )


def _read_candidate(directory: Path, space: SearchSpace) -> Candidate:
    metadata = ModelDirectory(directory).read_metadata()
    if metadata.arch == FACTORY_ARCH:
        raise InputError(f"{directory}: search cannot build a `factory` network. Use `load` in a recipe.")
    return space.create_candidate(metadata.arch, metadata.image_size, metadata.width)


def _get_check_values(budget: CheckSpec, model_name: str) -> dict[str, Any]:
    return budget.model_dump(exclude_none=True) | {"model": model_name}


def _add_conclusions(
    recipe: IncrementalRecipe, trial: Trial, teacher_description: str, report: Report
) -> None:
    """Record the search's choices and advice as notes of the final model, and fail a result near chance."""
    best = report.model(FINAL_MODEL_NAME)
    trained = report.model(TRAINED_MODEL_NAME)
    default_epochs = recipe.resolve_training_defaults(trial.candidate.get_stage_values()).epochs
    time_advice = advise_on_time(
        report,
        report.model(trial.name),
        trained,
        default_epochs=default_epochs,
        max_epochs=MAX_EPOCH_MULTIPLIER * default_epochs,
    )
    best.notes += [
        f"Architecture {best.arch}, input {best.image_size} px, teacher {teacher_description}.",
        time_advice,
        advise_on_size(report, best),
    ]
    report.failures += check_above_chance(best)
