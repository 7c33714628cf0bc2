"""Write a command's output files atomically, and never over a file that plantcompress did not write."""

import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from plantcompress.errors import InputError

OwnershipTest = Callable[[Path], bool]
"""Returns whether an existing, non-empty file is an earlier output of the same kind, from its content."""


def write_output_files(contents: Mapping[Path, bytes | str], is_own_file: OwnershipTest) -> None:
    """Write each of `contents`, text as UTF-8, after `check_output_files`. Creates missing directories.

    No file is replaced until all are on disk, so a full disk or an interrupt keeps the previous output.
    Files are replaced in the order of `contents`.
    """
    check_output_files(contents, is_own_file)
    temporary_files: dict[Path, Path] = {}
    try:
        for file, content in contents.items():
            data = content.encode() if isinstance(content, str) else content
            if _is_stream(file):
                file.write_bytes(data)
                continue
            destination = file.resolve()
            temporary_files[destination] = destination.with_name(f".plantcompress-{uuid.uuid4().hex}.tmp")
            _write_temporary_file(temporary_files[destination], data, destination)
        for destination, temporary_file in temporary_files.items():
            temporary_file.replace(destination)
    finally:
        for temporary_file in temporary_files.values():
            temporary_file.unlink(missing_ok=True)


def check_output_files(files: Iterable[Path], is_own_file: OwnershipTest) -> None:
    """Raise InputError unless each of `files` can be written, and is absent, empty or passes `is_own_file`.

    A command calls this before its slow work, so that it fails early.
    """
    for file in files:
        if _is_stream(file):
            continue
        if file.is_dir():
            raise InputError(f"{file} is a directory, but the output path must be a file.")
        if file.exists() and file.stat().st_size > 0 and not is_own_file(file):
            raise InputError(
                f"{file} already exists, and this command did not write it. "
                "Choose another output path, or delete the file."
            )
        check_directory_writable(file.resolve().parent)


def check_directory_writable(directory: Path) -> None:
    """Raise InputError unless files can be created in `directory`, which need not exist yet."""
    ancestors = (directory, *directory.absolute().parents)
    existing_ancestor = next(path for path in ancestors if os.path.lexists(path))
    if not existing_ancestor.is_dir():
        raise InputError(f"{existing_ancestor} is not a directory, so {directory} cannot hold the output.")
    try:
        # Unlike `os.access`, a real file also detects access control lists and read-only network shares.
        tempfile.TemporaryFile(dir=existing_ancestor).close()
    except OSError as error:
        raise InputError(
            f"Cannot write to {existing_ancestor}: {error.strerror}. Choose another output path."
        ) from error


def _is_stream(file: Path) -> bool:
    """Return whether `file` is a device or a pipe, such as /dev/stdout, which has no content to lose."""
    return file.is_char_device() or file.is_fifo()


def _write_temporary_file(temporary_file: Path, data: bytes, destination: Path) -> None:
    """Write `data` to disk with the permissions of `destination`, which any OSError names."""
    try:
        temporary_file.parent.mkdir(parents=True, exist_ok=True)
        with temporary_file.open("xb") as stream:
            stream.write(data)
            stream.flush()
            os.fsync(stream.fileno())
    except OSError as error:
        error.filename = str(destination)
        raise
    if destination.exists():
        shutil.copymode(destination, temporary_file)
