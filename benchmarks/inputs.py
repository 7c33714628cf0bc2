"""Random image datasets and subprocess measurements, shared by the benchmark scripts."""

import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from plantcompress.cli.exit_codes import ExitCode

CLI_COMMAND = [sys.executable, "-m", "plantcompress"]
IMAGE_SIZE = 32


@dataclass(frozen=True)
class ResourceUsage:
    """The wall-clock time, CPU time and peak resident memory of one process."""

    seconds: float
    cpu_seconds: float
    peak_memory_bytes: int

    def format_cells(self) -> list[str]:
        return [f"{self.seconds:.1f} s", f"{self.peak_memory_bytes / 1e6:,.0f} MB"]


def write_random_dataset(directory: Path, image_count: int, class_count: int) -> None:
    """Write `image_count` JPEG files, in one subdirectory per class, unless `directory` exists.

    Each image is random noise plus a color offset that depends on its class.
    """
    if directory.exists():
        return
    rng = np.random.default_rng(0)
    for label in range(class_count):
        class_directory = directory / f"class {label}"
        class_directory.mkdir(parents=True)
        color_offset = rng.integers(0, 96, size=3, dtype=np.uint8)
        noise_images = rng.integers(0, 160, size=(image_count // class_count, 8, 8, 3), dtype=np.uint8)
        for index, noise in enumerate(noise_images):
            image = Image.fromarray(noise + color_offset).resize((IMAGE_SIZE, IMAGE_SIZE))
            image.save(class_directory / f"{index}.jpg")


def measure_command(command: list[str], directory: Path) -> ResourceUsage:
    """Run `command` in `directory`, with `directory/cache` as the cache, and return its resource usage."""
    environment = os.environ | {"PLANTCOMPRESS_CACHE": "cache"}
    start_time = time.monotonic()
    with tempfile.TemporaryFile("w+") as stderr_file:
        process = subprocess.Popen(
            command, cwd=directory, env=environment, stdout=subprocess.DEVNULL, stderr=stderr_file
        )
        _, wait_status, rusage = os.wait4(process.pid, 0)
        exit_code = os.waitstatus_to_exitcode(wait_status)
        # A model of one epoch may fail a check, but the command has then done all of its work.
        has_failed_check = exit_code == ExitCode.CHECK_FAILED and command[: len(CLI_COMMAND)] == CLI_COMMAND
        if exit_code != ExitCode.SUCCESS and not has_failed_check:
            stderr_file.seek(0)
            raise RuntimeError(f"{command} exited with code {exit_code}:\n{stderr_file.read()}")
    usage = ResourceUsage(
        seconds=time.monotonic() - start_time,
        cpu_seconds=rusage.ru_utime + rusage.ru_stime,
        peak_memory_bytes=rusage.ru_maxrss * 1024,
    )
    print(*command[2:], *usage.format_cells(), file=sys.stderr)
    return usage
