"""`measure --runtime cortex-m4`: the results of the runtime `c`, with the cost of the emulated firmware."""

from pathlib import Path

import onnx

from plantcompress.evaluation.firmware import BOARD_MEMORY_BYTES, list_missing_tools, run_firmware
from plantcompress.export.c.writer import create_test_pattern
from plantcompress.export.int8_graph import parse_int8_graph
from plantcompress.formats.report import ModelResult

DEBIAN_PACKAGES = "gcc-arm-none-eabi libnewlib-arm-none-eabi qemu-system-arm"
COMPUTED_NOTE = "flash and RAM are computed, not measured"


def measure_firmware(result: ModelResult, onnx_file: Path) -> ModelResult:
    """Return `result` with the flash, RAM and instructions of `onnx_file` on the emulated board.

    If the firmware cannot run there, `result` keeps its computed flash and RAM. A note says which applies.
    """
    missing_tools = list_missing_tools()
    measured_fields = {}
    if missing_tools:
        note = f"{COMPUTED_NOTE}. Missing: {', '.join(missing_tools)}. On Debian, install {DEBIAN_PACKAGES}."
    elif max(result.size_bytes, result.ram_bytes or 0) > BOARD_MEMORY_BYTES:
        note = f"{COMPUTED_NOTE}: the emulated board has {BOARD_MEMORY_BYTES:,} bytes of each."
    else:
        graph = parse_int8_graph(onnx.load(onnx_file))
        run = run_firmware(graph, create_test_pattern(graph.image.width)[None])
        measured_fields = {
            "size_bytes": run.footprint.flash_bytes,
            "ram_bytes": run.footprint.ram_bytes,
            "instruction_count": run.instruction_count,
        }
        note = "whole firmware, measured on QEMU's Cortex-M4. The count is emulated instructions, not cycles."
    return result.model_copy(update={**measured_fields, "notes": [*result.notes, note]})
