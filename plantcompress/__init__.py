"""Turn labelled plant photos into a small, fast, accurate classifier.

Status messages go to the "plantcompress" logger at level INFO; `logging.basicConfig(level=logging.INFO)`
shows them. Each function imports its implementation when called, so importing the package is fast.
"""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from plantcompress.errors import InputError
from plantcompress.telemetry import disable_telemetry

if TYPE_CHECKING:
    from plantcompress.formats.report import Report
    from plantcompress.inference.prediction import Prediction

__all__ = ["InputError", "open_report", "predict", "run", "search"]

# Every entry point imports this module before any dependency.
disable_telemetry()


def run(
    *recipes: str | Path,
    data: str | Path | None = None,
    out: str | Path | None = None,
    overrides: Mapping[str, object] | None = None,
    only: str | None = None,
) -> Report:
    """Run recipes as `plantcompress run` does. Missed budgets are listed in the report's `failures`.

    Args:
        recipes: YAML files or names of built-in recipes.
        data: Replaces the recipe's `data.path`.
        out: The output directory. Default: `runs/NAME`.
        overrides: Values as `--set` takes them, such as `{"student.epochs": 3}`.
        only: Build only this stage or model, and its dependencies.
    """
    from plantcompress.pipeline.runner import run_recipe
    from plantcompress.recipe.loader import load_recipe

    recipe = load_recipe(recipes, data, overrides or {})
    return run_recipe(recipe, output_directory=Path(out) if out else None, only=only)


def search(
    data: str | Path,
    seconds: float = 900,
    out: str | Path | None = None,
    start: str | Path | None = None,
    seed: int = 0,
    target: str | None = None,
    overrides: Mapping[str, object] | None = None,
    **budget: float | str,
) -> Report:
    """Search for the most accurate model within a budget, as `plantcompress search` does.

    Args:
        data: A directory, a .zip file, a table or the name of a built-in dataset.
        seconds: The time limit in seconds.
        out: The output directory. Default: `runs/search`.
        start: A trained model to prune and to distill from.
        seed: The random seed of every stage.
        target: The deployment runtime that the budget applies to. Default: onnxruntime.
        overrides: Values of the `data` block by address, such as `{"data.fold": 1}`.
        budget: Any of `max_size`, `max_ram`, `max_gflops` and `max_latency_ms`.
    """
    # The imports count against the time limit.
    deadline = time.monotonic() + seconds

    from plantcompress.model_search.search import search_model
    from plantcompress.recipe.schema import CheckSpec
    from plantcompress.recipe.yaml_parser import attach_location, validate_spec

    return search_model(
        data=str(data),
        budget=validate_spec(CheckSpec, attach_location(budget, "search"), "the budget"),
        deadline=deadline,
        output_directory=Path(out) if out else None,
        initial_model=Path(start) if start else None,
        seed=seed,
        target=target,
        overrides=overrides or {},
    )


def open_report(run: str | Path) -> Report:
    """Read the report of the run directory `run`."""
    from plantcompress.formats.run_directory import RunDirectory

    return RunDirectory(Path(run)).read_report()


def predict(
    model: str | Path,
    photos: str | Path | Sequence[str | Path],
    top: int = 1,
    min_confidence: float | None = None,
) -> list[Prediction]:
    """Classify images, and return one prediction for each.

    Args:
        model: A `model.onnx` file, its directory, or an exported `.tflite` file.
        photos: Image files, or directories to search for images.
        top: The number of most probable classes in each prediction.
        min_confidence: A lower confidence is `unsure`. Default: the model's threshold.
    """
    from plantcompress.inference.prediction import predict_images

    paths = [photos] if isinstance(photos, str | Path) else photos
    return predict_images(Path(model), [Path(path) for path in paths], top, min_confidence)
