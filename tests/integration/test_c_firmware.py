"""The generated C code on an emulated Cortex-M4."""

import json

import numpy as np
import onnx
import pytest
from int8_networks import TINY_MODEL_FILE, create_random_images, create_random_model

from plantcompress.evaluation import firmware
from plantcompress.evaluation.firmware import FirmwareRun, list_missing_tools, run_firmware
from plantcompress.export.c.footprint import compute_footprint
from plantcompress.export.c.simulation import Simulation
from plantcompress.export.int8_graph import parse_int8_graph
from plantcompress.export.int8_layers import Int8Graph

STRICT_FLAGS = ("-Wall", "-Wextra", "-Werror")

needs_arm_tools = pytest.mark.skipif(bool(list_missing_tools()), reason="needs Arm GCC and QEMU")


def run_and_compare(graph: Int8Graph, *flags: str) -> FirmwareRun:
    """Run `graph` on the emulated board, and assert that its outputs are those of the simulation."""
    images = create_random_images(graph.image.width, count=2)
    run = run_firmware(graph, images, extra_flags=[*STRICT_FLAGS, *flags])
    expected = Simulation(graph).compute_outputs(images)
    np.testing.assert_allclose(run.records["logits"], expected.logits, atol=1e-5)
    np.testing.assert_allclose(run.records["outlier_score"], expected.outlier_scores, atol=1e-5)
    return run


@needs_arm_tools
@pytest.mark.parametrize("seed", range(6))
def test_random_network_matches_the_simulation_and_the_computed_footprint(seed):
    graph = parse_int8_graph(create_random_model(seed))

    measured = run_and_compare(graph).footprint

    computed = compute_footprint(graph)
    assert computed.flash_bytes == pytest.approx(measured.flash_bytes, rel=0.1)
    assert computed.ram_bytes == pytest.approx(measured.ram_bytes, rel=0.1)


@needs_arm_tools
@pytest.mark.parametrize(
    "flags",
    [
        ("-O0",),
        ("-Os", "-fno-omit-frame-pointer"),
        ("-DMODEL_PORTABLE",),
    ],
)
def test_other_compiler_options_give_the_same_outputs(flags):
    run_and_compare(parse_int8_graph(create_random_model(6)), *flags)


def measure_tiny(run_cli) -> dict:
    result = run_cli("measure", TINY_MODEL_FILE, "--runtime", "cortex-m4", "--json")
    assert result.exit_code == 0, result.stderr
    (model,) = json.loads(result.stdout)["models"]
    return model


@needs_arm_tools
def test_measure_reports_tiny_within_its_firmware_budgets(run_cli):
    model = measure_tiny(run_cli)

    assert model["size_bytes"] <= 45_000
    assert model["ram_bytes"] <= 22_000
    # The network has 10.8 M multiply-accumulates, and no instruction does more than two.
    assert 5_400_000 < model["instruction_count"] <= 14_500_000


def test_measure_computes_flash_and_ram_without_an_emulator(run_cli, monkeypatch):
    monkeypatch.setattr(firmware, "EMULATOR", "no-such-emulator")

    model = measure_tiny(run_cli)

    expected = compute_footprint(parse_int8_graph(onnx.load(TINY_MODEL_FILE)))
    assert (model["size_bytes"], model["ram_bytes"]) == (expected.flash_bytes, expected.ram_bytes)
    assert model["instruction_count"] is None
    table = run_cli("measure", TINY_MODEL_FILE, "--runtime", "cortex-m4").stdout
    assert f"{expected.ram_bytes:,}" in table
