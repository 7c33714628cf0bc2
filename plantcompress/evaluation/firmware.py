"""Build a model's C code as Cortex-M4 firmware with Arm GCC, and run it in QEMU."""

import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from plantcompress.export.c.footprint import Footprint
from plantcompress.export.c.toolchain import run_tool, write_sources
from plantcompress.export.c.writer import SOURCE_FILE, render_c_files
from plantcompress.export.int8_layers import Int8Graph

COMPILER = "arm-none-eabi-gcc"
SIZE_TOOL = "arm-none-eabi-size"
EMULATOR = "qemu-system-arm"
BOARD_DIRECTORY = Path(__file__).parent / "cortex_m4"
BOARD_FILE_NAMES = ("firmware.c", "link.ld")
# The board has 4 MiB each of flash and RAM. This leaves room for the stack and for an estimate's error.
BOARD_MEMORY_BYTES = 4_000_000
FIRMWARE_FILE = "firmware.elf"
COMPILER_FLAGS = (
    *("-mcpu=cortex-m4", "-mthumb", "-mfpu=fpv4-sp-d16", "-mfloat-abi=hard"),
    *("-std=c99", "-O2", "-ffunction-sections", "-fdata-sections"),
    *("-nostartfiles", "--specs=nosys.specs", "-T", "link.ld", "-Wl,--gc-sections"),
)
EMULATOR_FLAGS = (
    *("-M", "mps2-an386", "-display", "none", "-monitor", "none", "-serial", "null", "-nic", "none"),
    *("-semihosting-config", "enable=on,target=native", "-icount", "shift=0"),
)
# With `-icount shift=0` an instruction takes 1 ns, and the board's timer runs at 25 MHz.
INSTRUCTIONS_PER_TICK = 40
# `frame_record` of firmware.c.
RECORD_FIELDS = (
    ("tick_count", "<u4"),
    ("class_index", "<i4"),
    ("probability", "<f4"),
    ("outlier_score", "<f4"),
    ("unsure", "<i4"),
)
STACK_RECORD_BYTES = 4


@dataclass(frozen=True)
class FirmwareRun:
    """The measurements of one run on N frames."""

    footprint: Footprint
    records: NDArray[Any]
    """A structured array of shape (N,), with `RECORD_FIELDS` and `logits`."""

    @property
    def instruction_count(self) -> int:
        """The median number of instructions from a frame's first row to its result."""
        return INSTRUCTIONS_PER_TICK * int(np.median(self.records["tick_count"]))


def list_missing_tools() -> list[str]:
    """Return the programs and libraries that `run_firmware` needs and that are not installed."""
    missing_tools = [name for name in (COMPILER, SIZE_TOOL, EMULATOR) if shutil.which(name) is None]
    if COMPILER not in missing_tools:
        # GCC prints the name unchanged if it finds no such file.
        library_path = run_tool([COMPILER, "-print-file-name=libc.a"]).strip()
        if not Path(library_path).is_absolute():
            missing_tools.append("newlib")
    return missing_tools


def run_firmware(
    graph: Int8Graph,
    frames: NDArray[np.uint8],
    pixel_format: str = "MODEL_RGB888",
    extra_flags: Sequence[str] = (),
) -> FirmwareRun:
    """Run the self-test, then classify `frames` (N, height, width, bytes per pixel) on the emulated board.

    `pixel_format` is a constant of model.h, and `extra_flags` go to the compiler. Raises `ToolError`.
    """
    _, height, width, pixel_bytes = frames.shape
    frame_macros = {
        "WIDTH": width,
        "HEIGHT": height,
        "FORMAT": pixel_format,
        "ROW_BYTES": width * pixel_bytes,
    }
    flags = [
        *COMPILER_FLAGS,
        *(f"-DFRAME_{name}={value}" for name, value in frame_macros.items()),
        *extra_flags,
    ]
    sources = render_c_files(graph) | {
        name: (BOARD_DIRECTORY / name).read_text() for name in BOARD_FILE_NAMES
    }
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        write_sources(sources, directory)
        frames.tofile(directory / "frames.bin")
        run_tool([COMPILER, *flags, "firmware.c", SOURCE_FILE, "-o", FIRMWARE_FILE], directory)
        size_table = run_tool([SIZE_TOOL, FIRMWARE_FILE], directory)
        run_tool([EMULATOR, *EMULATOR_FLAGS, "-kernel", FIRMWARE_FILE], directory)
        results = (directory / "results.bin").read_bytes()
    text_bytes, data_bytes, bss_bytes = map(int, size_table.splitlines()[1].split()[:3])
    stack_bytes = int.from_bytes(results[-STACK_RECORD_BYTES:], "little")
    record_type = np.dtype([*RECORD_FIELDS, ("logits", "<f4", (len(graph.head.weights),))])
    return FirmwareRun(
        footprint=Footprint(
            flash_bytes=text_bytes + data_bytes, ram_bytes=data_bytes + bss_bytes + stack_bytes
        ),
        records=np.frombuffer(results[:-STACK_RECORD_BYTES], record_type),
    )
