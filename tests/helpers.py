"""Test inputs, CLI results and subprocess control, shared by the unit and integration tests."""

import json
import shutil
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pytest
from PIL import Image

if TYPE_CHECKING:
    from playwright.sync_api import Page

REPOSITORY_ROOT = Path(__file__).parents[1]
INPUT_ERROR_EXIT_CODE = 2
POLL_INTERVAL_SECONDS = 0.01


@dataclass
class CliResult:
    """The exit code and output of one CLI invocation."""

    exit_code: int
    stdout: str
    stderr: str

    def parse_json(self) -> Any:
        """Assert that the command succeeded, and return its parsed stdout."""
        assert self.exit_code == 0, self.stderr
        return json.loads(self.stdout)

    def get_input_error(self) -> str:
        """Assert that the command rejected its input and wrote nothing to stdout, and return its stderr."""
        assert self.exit_code == INPUT_ERROR_EXIT_CODE, self
        assert self.stdout == "", self
        return self.stderr


def write_recipe(directory: Path, text: str, name: str = "recipe.yaml") -> Path:
    """Write `text` to `directory/name` and return that path."""
    file = directory / name
    file.write_text(text, "utf-8")
    return file


def create_test_image(seed: int | Sequence[int], size: int = 48) -> Image.Image:
    """Return a smooth `size` x `size` RGB image that is not a near-duplicate of any other seed's."""
    low_resolution = np.random.default_rng(seed).integers(0, 256, (6, 6, 3), dtype=np.uint8)
    return Image.fromarray(low_resolution).resize((size, size), Image.Resampling.BICUBIC)


def write_test_images(root: Path, directories: Iterable[str], count: int = 12, start: int = 0) -> list[Path]:
    """Write `count` distinct PNG files, numbered from `start`, to each of `directories` under `root`."""
    paths = []
    for directory in directories:
        (root / directory).mkdir(parents=True, exist_ok=True)
        for index in range(start, start + count):
            path = root / directory / f"{index}.png"
            create_test_image(seed=[*directory.encode(), index]).save(path)
            paths.append(path)
    return paths


def read_directory_files(directory: Path) -> dict[str, bytes]:
    """Return the content of every file under `directory`, by relative POSIX path."""
    files = [path for path in directory.rglob("*") if path.is_file()]
    return {file.relative_to(directory).as_posix(): file.read_bytes() for file in files}


def start_cli_process(*arguments: object, **popen_options: Any) -> subprocess.Popen[str]:
    """Start the CLI in a subprocess whose stdout and stderr are text pipes."""
    command = [sys.executable, "-m", "plantcompress", *map(str, arguments)]
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **popen_options
    )


def wait_for_checkpoint(process: subprocess.Popen[str], cache_directory: Path, after: int = 0) -> int:
    """Wait for a checkpoint whose modification time in nanoseconds exceeds `after`, and return that time.

    The test fails if `process` exits first.
    """
    while process.poll() is None:
        for file in cache_directory.glob("*.partial/checkpoints/*.checkpoint"):
            modified_ns = file.stat().st_mtime_ns
            if modified_ns > after:
                return modified_ns
        time.sleep(POLL_INTERVAL_SECONDS)
    _, stderr = process.communicate()
    pytest.fail(f"The process exited with code {process.returncode} before writing a checkpoint:\n{stderr}")


@contextmanager
def open_browser_page() -> Iterator[Page]:
    """Open a page in the system's Chromium or Chrome, or else in Playwright's Chromium."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        executable = shutil.which("chromium") or shutil.which("google-chrome")
        yield playwright.chromium.launch(executable_path=executable).new_page()
