"""Networks built by a user's factory function."""

import sys

import cloudpickle
import pytest

from plantcompress.errors import InputError
from plantcompress.models.factory import call_factory, hash_factory

LAYERS_SOURCE = """
import torch

class Network(torch.nn.Module):
    def forward(self, inputs):
        return {gain} * inputs
"""


def test_editing_an_imported_module_changes_the_factory_digest(tmp_path):
    (tmp_path / "network.py").write_text("from layers import Network")
    (tmp_path / "layers.py").write_text(LAYERS_SOURCE.format(gain=2))
    original_digest = hash_factory(f"{tmp_path}/network.py:Network")
    (tmp_path / "layers.py").write_text(LAYERS_SOURCE.format(gain=3))
    assert hash_factory(f"{tmp_path}/network.py:Network") != original_digest


def test_factory_modules_are_isolated_and_pickled_by_value(tmp_path):
    for gain in (2, 3):
        directory = tmp_path / str(gain)
        directory.mkdir()
        (directory / "network.py").write_text("from layers import Network")
        (directory / "layers.py").write_text(LAYERS_SOURCE.format(gain=gain))
        pickled_network = cloudpickle.dumps(call_factory(f"{directory}/network.py:Network", 2))
        assert "layers" not in sys.modules
        assert cloudpickle.loads(pickled_network)(1) == gain


@pytest.mark.parametrize(
    ("parameters", "output_expression", "expected_output_count"),
    [("width=8, num_classes=1000", "num_classes", 5), ("outputs", "outputs", 5), ("width=8", "width", 8)],
)
def test_class_count_is_passed_to_num_classes_or_the_required_parameter(
    tmp_path, parameters, output_expression, expected_output_count
):
    source = f"import torch\ndef build({parameters}): return torch.nn.Linear(2, {output_expression})"
    (tmp_path / "network.py").write_text(source)
    assert call_factory(f"{tmp_path}/network.py:build", 5).out_features == expected_output_count


@pytest.mark.parametrize("source", ["def other(): ...", "def build(): return 1", "def build(): 1 / 0"])
def test_invalid_factory_raises_input_error_that_names_its_file(tmp_path, source):
    (tmp_path / "network.py").write_text(source)
    with pytest.raises(InputError, match=r"network\.py"):
        call_factory(f"{tmp_path}/network.py:build", 5)
