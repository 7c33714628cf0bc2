"""A sample of `benchmarks/architectures.py`, and the refusal of what an architecture cannot do."""

import importlib
import random

import pytest
from helpers import REPOSITORY_ROOT, write_recipe

import plantcompress
from plantcompress.errors import InputError

# The benchmark's architectures with the fewest layers, which take seconds each.
SMALL_ARCHITECTURES = ["test_resnet", "test_efficientnet", "test_byobnet", "torchvision:squeezenet1_1"]


@pytest.mark.parametrize("arch", random.Random(0).sample(SMALL_ARCHITECTURES, 2))
def test_family_trains_prunes_quantizes_and_reopens(arch, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(REPOSITORY_ROOT / "benchmarks")
    benchmark = importlib.import_module("architectures")
    image_size = benchmark.IMAGE_SIZES[arch]
    result = benchmark.run_architecture(
        arch, image_size, benchmark.create_dataset(tmp_path / "data", image_size), tmp_path
    )
    assert 0.2 < result.kept_fraction < 0.4
    assert result.method in ("ptq", "weights")


def test_invalid_image_size_of_a_later_stage_is_rejected_before_any_stage(
    dataset_directory, tmp_path, monkeypatch
):
    monkeypatch.setattr(
        "plantcompress.pipeline.runner.build_node", lambda *_: pytest.fail("A stage was built.")
    )
    stages = "[{train: {arch: leafnet}}, {distill: {arch: 'torchvision:squeezenet1_1', image_size: 16}}]"
    recipe_file = write_recipe(tmp_path, f"{{data: {{image_size: 32}}, stages: {stages}}}")
    with pytest.raises(InputError, match="image_size"):
        plantcompress.run(recipe_file, data=dataset_directory, out=tmp_path / "out")
