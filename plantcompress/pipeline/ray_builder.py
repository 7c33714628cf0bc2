"""Build and evaluate a recipe's models on a Ray cluster, into a cache that all its machines share."""

import os
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from plantcompress.cache import get_cache_directory
from plantcompress.console import configure_logging, suppress_library_output
from plantcompress.data.dataset import Dataset
from plantcompress.errors import InputError, get_first_line, import_extra
from plantcompress.pipeline.builder import build_node, log_model_status, select_stage_dataset
from plantcompress.pipeline.cached_model import CachedModel
from plantcompress.pipeline.graph import Node
from plantcompress.pipeline.results import evaluate_cached_model
from plantcompress.recipe.config import StageConfig
from plantcompress.telemetry import OPT_OUT_VARIABLES

MAX_TASK_RETRIES = 5


def build_on_ray(
    address: str,
    nodes: list[Node],
    configs: Mapping[str, StageConfig],
    dataset: Dataset,
    extra_test_sets: Mapping[str, Dataset],
) -> dict[str, CachedModel]:
    """Fill the cache with the model and the evaluation of each node, and return the models.

    `configs` and the result are keyed by node name. A model's cache key has the device of its worker.
    Ray retries the task of a lost worker on another, which resumes from the checkpoint in the cache.
    """
    _check_existing_cluster(address)
    ray = import_extra("ray", "ray")
    for node in nodes:
        teacher_config = configs[node.teacher.name] if node.teacher else None
        stage_dataset = select_stage_dataset(dataset, configs[node.name], teacher_config)
        _decode_images(configs[node.name].image_size, [dataset, stage_dataset], extra_test_sets)
    cache_directory = get_cache_directory().absolute()
    worker_variables = OPT_OUT_VARIABLES | {"PLANTCOMPRESS_CACHE": str(cache_directory)}
    try:
        ray.init(address, runtime_env={"env_vars": worker_variables})
    except (ConnectionError, ValueError) as error:
        raise InputError(
            f"--ray {address}: cannot connect to a Ray cluster: {get_first_line(error)}"
        ) from None

    # A worker that cannot see this file does not share the cache directory.
    marker_file = cache_directory / "plantcompress-locks" / f"shared-{uuid.uuid4().hex}"
    marker_file.touch()
    try:
        build_tasks, evaluation_tasks = _submit_tasks(
            ray, nodes, configs, dataset=dataset, extra_test_sets=extra_test_sets, marker_file=marker_file
        )
        pending_tasks = [*build_tasks.values(), *evaluation_tasks]
        while pending_tasks:
            finished_tasks, pending_tasks = ray.wait(pending_tasks)
            ray.get(finished_tasks)  # Raises the exception of a failed task.
        models = {name: ray.get(task) for name, task in build_tasks.items()}
        for model in models.values():
            log_model_status(model, is_cache_hit=True)
        return models
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, InputError | OSError):
            raise error.cause from None
        raise
    except ray.exceptions.RayError as error:
        raise InputError(
            f"The Ray cluster failed: {get_first_line(error)} Repeat the command to resume the run."
        ) from None
    finally:
        marker_file.unlink()
        ray.shutdown()


def _check_existing_cluster(address: str) -> None:
    """Raise `InputError` if `ray.init(address)` would start a head node.

    A head node queries cloud metadata addresses even when usage statistics are disabled.
    """
    if address == "auto":
        address = os.environ.get("RAY_ADDRESS", address)
    if address == "local":
        raise InputError(
            '--ray: the address "local" would start a Ray head node, which queries cloud metadata services. '
            "Pass the address of a running cluster, or omit --ray."
        )


def _decode_images(image_size: int, datasets: list[Dataset], extra_test_sets: Mapping[str, Dataset]) -> None:
    """Decode all images into the cache on the driver, so that workers need no access to the image files."""
    for dataset in datasets:
        dataset.get_train_images()
        dataset.get_eval_images("val", image_size)
    for test_set in (*datasets, *extra_test_sets.values()):
        test_set.get_eval_images("test", image_size)


def _submit_tasks(
    ray: Any,
    nodes: list[Node],
    configs: Mapping[str, StageConfig],
    dataset: Dataset,
    extra_test_sets: Mapping[str, Dataset],
    marker_file: Path,
) -> tuple[dict[str, Any], list[Any]]:
    """Submit a build task and an evaluation task for each node, and return their object references."""
    create_remote_function = ray.remote(**_choose_task_resources(ray, nodes), max_retries=MAX_TASK_RETRIES)
    build_function = create_remote_function(_build_on_worker)
    evaluate_function = create_remote_function(_evaluate_on_worker)
    dataset_reference = ray.put(dataset)
    test_sets_reference = ray.put(extra_test_sets)

    build_tasks: dict[str, Any] = {}
    for node in nodes:
        dependency_tasks = [build_tasks[dependency.name] for dependency in node.dependencies]
        build_tasks[node.name] = build_function.remote(
            marker_file, node, configs[node.name], dataset_reference, *dependency_tasks
        )
    evaluation_tasks = [
        evaluate_function.remote(task, dataset_reference, test_sets_reference)
        for task in build_tasks.values()
    ]
    return build_tasks, evaluation_tasks


def _build_on_worker(
    marker_file: Path, node: Node, config: StageConfig, dataset: Dataset, *dependencies: CachedModel
) -> CachedModel:
    if not marker_file.exists():
        raise InputError(
            f"A Ray worker cannot access {marker_file.parents[1]}. "
            "Set PLANTCOMPRESS_CACHE to a shared directory."
        )
    configure_logging()
    with suppress_library_output():
        return build_node(node, config, dataset, {model.node.name: model for model in dependencies})


def _evaluate_on_worker(model: CachedModel, dataset: Dataset, extra_test_sets: Mapping[str, Dataset]) -> None:
    configure_logging()
    with suppress_library_output():
        evaluate_cached_model(model, dataset, extra_test_sets)


def _choose_task_resources(ray: Any, nodes: list[Node]) -> dict[str, int]:
    """Request one GPU for each task if the cluster has GPUs; otherwise divide its CPUs among the branches."""
    machines = [machine["Resources"] for machine in ray.nodes() if machine["Alive"]]
    cpus_per_gpu = [machine.get("CPU", 0) // machine["GPU"] for machine in machines if machine.get("GPU")]
    if cpus_per_gpu:
        return {"num_gpus": 1, "num_cpus": int(min(cpus_per_gpu))}

    cpu_counts = [machine["CPU"] for machine in machines if machine.get("CPU")] or [1]
    dependency_names = {dependency.name for node in nodes for dependency in node.dependencies}
    leaf_count = len(nodes) - len(dependency_names)
    cpus_per_task = min(*cpu_counts, sum(cpu_counts) // leaf_count)
    return {"num_cpus": int(max(1, cpus_per_task))}
