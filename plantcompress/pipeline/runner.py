"""Run a recipe: build its models, evaluate and check them, and publish the run directory."""

import os
import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext, redirect_stdout
from pathlib import Path

from plantcompress.console import log_status
from plantcompress.data.dataset import Dataset
from plantcompress.data.dataset_loading import open_dataset, open_test_set
from plantcompress.errors import check_classes_known
from plantcompress.formats.publishing import (
    FileContent,
    check_output_directory,
    list_run_files,
    list_target_files,
    publish_files,
)
from plantcompress.formats.report import Report
from plantcompress.formats.run_directory import ModelDirectory, RunDirectory
from plantcompress.pipeline.base_network import resolve_base_network
from plantcompress.pipeline.builder import build_node, check_input_paths
from plantcompress.pipeline.cached_model import CachedModel
from plantcompress.pipeline.config_resolution import resolve_config
from plantcompress.pipeline.graph import Node, plan_recipe, select_nodes, select_required_nodes
from plantcompress.pipeline.leakage import (
    create_combined_record,
    get_or_build_record_file,
    read_loaded_records,
)
from plantcompress.pipeline.preflight import check_architectures
from plantcompress.pipeline.ray_builder import build_on_ray
from plantcompress.pipeline.results import collect_results, evaluate_cached_model
from plantcompress.pipeline.saved_recipe import render_resolved_recipe
from plantcompress.pipeline.target_support import check_target_support
from plantcompress.recipe.loader import Recipe
from plantcompress.recipe.paths import check_paths_resolved
from plantcompress.recipe.schema import DataSpec, sanitize_name
from plantcompress.reporting.checks import check_budget_classes, check_budgets
from plantcompress.reporting.predictions_csv import render_split_predictions
from plantcompress.reporting.render import render_report_files
from plantcompress.reporting.stage_checks import check_stage_limits
from plantcompress.reporting.summary import format_data_summary

DEFAULT_RUNS_DIRECTORY = Path("runs")


def run_recipe(
    recipe: Recipe,
    output_directory: Path | None = None,
    only: str | None = None,
    ray_address: str | None = None,
    dataset: Dataset | None = None,
    review_report: Callable[[Report], None] | None = None,
) -> Report:
    """Run `recipe` and publish its results to `output_directory`, by default `runs/NAME`.

    `only` names the stage or model to build, with its dependencies. `ray_address` is a Ray cluster to build
    on. `dataset` is the recipe's dataset, if the caller has already opened it. `review_report` may add notes
    and failures before the report is published.
    """
    output_directory = output_directory or DEFAULT_RUNS_DIRECTORY / sanitize_name(recipe.name)
    with _join_torchrun_process_group():
        all_nodes = plan_recipe(recipe)
        required_nodes = select_required_nodes(all_nodes, only)
        check_output_directory(output_directory, recipe.name, _list_planned_files(recipe, required_nodes))
        check_paths_resolved(recipe.spec.data.model_dump(), DataSpec, recipe.document.get_location("data"))
        for node in all_nodes:
            check_input_paths(node)

        max_image_size = max(resolve_base_network(node, recipe.spec).image_size for node in all_nodes)
        dataset = dataset or open_dataset(recipe.spec.data, max_image_size, read_loaded_records(all_nodes))
        check_budget_classes(recipe.spec.check, dataset.classes)
        extra_test_sets = _open_extra_test_sets(recipe.spec.data, dataset, all_nodes, max_image_size)
        data_summary = dataset.summarize()
        log_status(format_data_summary(data_summary))

        train_count = len(dataset.split_indices["train"])
        configs = {node.name: resolve_config(node, recipe.spec, train_count) for node in all_nodes}
        check_architectures(required_nodes, recipe.spec)
        check_target_support(recipe.spec.target, required_nodes, configs, dataset)
        models: dict[str, CachedModel] = {}
        if ray_address:
            with redirect_stdout(sys.stderr):  # Ray prints its own status to stdout.
                models = build_on_ray(ray_address, required_nodes, configs, dataset, extra_test_sets)
        else:
            for node in required_nodes:
                models[node.name] = build_node(node, configs[node.name], dataset, models)

        results, machine = collect_results(models, dataset, extra_test_sets)
        report = Report(
            recipe=recipe.name,
            target=recipe.spec.target,
            data=data_summary,
            machine=machine,
            models=results,
            deliverable=(recipe.spec.check and recipe.spec.check.model) or recipe.stages[-1].name,
            recipe_text=render_resolved_recipe(recipe, all_nodes, configs, output_directory),
        )
        _apply_checks(report, recipe, all_nodes)
        if review_report:
            review_report(report)
        files = _collect_run_files(report, models, dataset, extra_test_sets)
        publish_files(output_directory, recipe.name, files)
        log_status(
            f"Wrote the results to {output_directory}; open {RunDirectory(output_directory).html_file}."
        )
        return report


def _list_planned_files(recipe: Recipe, nodes: list[Node]) -> list[str]:
    """Return the relative path of every file that building `nodes` may publish."""
    quantized_names = [node.name for node in nodes if node.kind == "quantize"]
    target_paths = list_target_files(quantized_names, recipe.spec.target)
    return list_run_files(node.name for node in nodes) + target_paths


def _join_torchrun_process_group() -> AbstractContextManager[object]:
    """Return a context that joins the process group under torchrun, and does nothing otherwise."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return nullcontext()
    from plantcompress.training.distributed import join_process_group

    return join_process_group()


def _open_extra_test_sets(
    data_spec: DataSpec, dataset: Dataset, nodes: list[Node], image_size: int
) -> dict[str, Dataset]:
    """Open `data.extra_tests`, without the training images of any of `nodes`."""
    if not data_spec.extra_tests:
        return {}
    records = [create_combined_record(nodes, dataset).select_training_images()]
    test_sets = {}
    for name, test_spec in data_spec.extra_tests.items():
        test_set = open_test_set(DataSpec(path=test_spec.path), image_size, test_spec.class_map, records)
        check_classes_known(
            test_set.classes, dataset.classes, f"{test_spec.path}: the training data", "Set `class_map`."
        )
        test_sets[name] = test_set
    return test_sets


def _apply_checks(report: Report, recipe: Recipe, nodes: list[Node]) -> None:
    """Set `report.check` and `report.failures` from the budgets of `quantize` stages and of `check`."""
    check_results = [result for model in report.models for result in check_stage_limits(model)]
    check = recipe.spec.check
    if check:
        model_name = str(report.deliverable)
        report.check = check.model_copy(update={"model": model_name})
        checked_names = {node.name for node in select_nodes(nodes, model_name, "check")}
        checked_models = [model for model in report.models if model.name in checked_names]
        check_results += check_budgets(checked_models, check, report.data.classes)
    report.failures = [str(result) for result in check_results if not result.passed]


def _collect_run_files(
    report: Report,
    models: Mapping[str, CachedModel],
    dataset: Dataset,
    extra_test_sets: Mapping[str, Dataset],
) -> dict[str, FileContent]:
    """Return the content of each file of the run directory, by relative path."""
    files: dict[str, FileContent] = {RunDirectory.RECIPE_NAME: report.recipe_text}
    files.update(render_report_files(report))
    for name, model in models.items():
        # A cache entry is shared between recipes, so node names are added to its lineage only here.
        metadata = model.directory.read_metadata()
        lineage = [*metadata.lineage, *_describe_lineage(model.node)]
        metadata = metadata.model_copy(update={"lineage": lineage})
        predictions = evaluate_cached_model(model, dataset, extra_test_sets).predictions
        model_files: dict[str, FileContent] = {
            ModelDirectory.METADATA_NAME: metadata.model_dump_json(indent=1),
            ModelDirectory.ONNX_NAME: model.directory.onnx_file,
            ModelDirectory.WEIGHTS_NAME: model.directory.weights_file,
            ModelDirectory.TRAINING_RECORD_NAME: get_or_build_record_file(model.node, dataset),
            ModelDirectory.PREDICTIONS_NAME: render_split_predictions(predictions, dataset),
        }
        model_files.update(
            {file_name: model.directory.path / file_name for file_name in model.target.file_names}
        )
        for file_name, content in model_files.items():
            files[RunDirectory.get_relative_model_path(name, file_name)] = content
    return files


def _describe_lineage(node: Node) -> list[str]:
    """Return the `lineage` entries of `model.json` for `node` and its ancestors, root first."""
    ancestor_entries = _describe_lineage(node.parent) if node.parent else []
    teacher_suffix = f", taught by {node.teacher.name}" if node.teacher else ""
    return [*ancestor_entries, f"{node.name}: {node.kind}{teacher_suffix}"]
