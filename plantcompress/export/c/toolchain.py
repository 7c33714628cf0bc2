"""Find and run the external programs that build and emulate the generated code."""

import os
import shlex
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from plantcompress.errors import InputError

HOST_COMPILERS = ("cc", "gcc", "clang")
TOOL_TIMEOUT_SECONDS = 900
MAX_QUOTED_OUTPUT_CHARACTERS = 600


class ToolError(InputError):
    """A compiler or an emulator failed."""


def find_host_compiler() -> list[str] | None:
    """Return the command of a C compiler with GCC's options: `CC` if it is set, or else one on the path."""
    configured_command = shlex.split(os.environ.get("CC", ""), posix=os.name == "posix")
    commands = [configured_command] if configured_command else [[name] for name in HOST_COMPILERS]
    return next((command for command in commands if shutil.which(command[0])), None)


def write_sources(sources: Mapping[str, str], directory: Path) -> None:
    """Write each of `sources`, by file name, into the build `directory`."""
    for name, content in sources.items():
        (directory / name).write_text(content, encoding="ascii")


def run_tool(command: Sequence[str], directory: Path | None = None) -> str:
    """Run `command` in `directory` and return its stdout, or raise `ToolError`."""
    try:
        process = subprocess.run(
            command,
            cwd=directory,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=TOOL_TIMEOUT_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ToolError(f"{command[0]} failed: {error}") from None
    if process.returncode != 0:
        output = process.stderr.strip()[-MAX_QUOTED_OUTPUT_CHARACTERS:]
        raise ToolError(f"{command[0]} exited with status {process.returncode}: {output}")
    return process.stdout
