"""What a stage records, and which other stages and machines its cache entry depends on."""

from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
from helpers import read_directory_files

from plantcompress.data.dataset_loading import open_dataset
from plantcompress.formats.run_directory import RunDirectory
from plantcompress.pipeline import builder, ray_builder
from plantcompress.pipeline.config_resolution import resolve_config
from plantcompress.pipeline.graph import plan_recipe
from plantcompress.pipeline.runner import run_recipe
from plantcompress.recipe.loader import load_recipe


def test_every_model_records_its_initialization(run_directory):
    run = RunDirectory(run_directory)
    for model in run.read_report().models:
        assert run.get_model_directory(model.name).read_metadata().initialization == "random"


@pytest.mark.usefixtures("run_directory")  # Fills the cache.
def test_image_size_of_a_later_stage_does_not_retrain_its_teacher(recipe_file, monkeypatch):
    monkeypatch.setattr(
        "plantcompress.pipeline.executor.execute_stage", lambda *_, **__: pytest.fail("Built.")
    )
    recipe = load_recipe([recipe_file], overrides={"student.image_size": 48})
    teacher = plan_recipe(recipe)[0]
    dataset = open_dataset(recipe.spec.data, image_size=48)
    config = resolve_config(teacher, recipe.spec, len(dataset.split_indices["train"]))
    assert builder.build_node(teacher, config, dataset, {}).directory.onnx_file.is_file()


def test_ray_driver_publishes_the_models_that_its_workers_built(
    run_directory, recipe_file, tmp_path, monkeypatch
):
    def create_remote_function(function):
        def call_on_worker(*arguments):
            with monkeypatch.context() as patch:
                patch.setattr(builder, "resolve_device_type", resolve_worker_device_type)
                return function(*arguments)

        return SimpleNamespace(remote=call_on_worker)

    # A mock that runs each task at once, in this process. An object reference is the value itself.
    ray = MagicMock(put=lambda value: value, get=lambda value: value, wait=lambda tasks: (tasks, []))
    ray.remote.return_value = create_remote_function
    ray.nodes.return_value = []
    resolve_worker_device_type = builder.resolve_device_type
    monkeypatch.setattr(
        builder, "resolve_device_type", lambda device: pytest.fail("The driver built a model.")
    )
    monkeypatch.setattr(ray_builder, "import_extra", lambda *names: ray)
    monkeypatch.setattr(ray_builder, "configure_logging", lambda: None)

    log_model_status = MagicMock()
    monkeypatch.setattr(ray_builder, "log_model_status", log_model_status)

    report = run_recipe(load_recipe([recipe_file]), tmp_path, ray_address="mock")
    assert log_model_status.call_count == len(report.models)
    assert read_directory_files(tmp_path / "models") == read_directory_files(run_directory / "models")
    assert ray.init.call_args.kwargs["runtime_env"]["env_vars"]["ORT_DISABLE_TELEMETRY"] == "1"
