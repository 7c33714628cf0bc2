"""Extract a .zip file to the cache."""

import lzma
import shutil
import zipfile
import zlib
from pathlib import Path

from plantcompress.cache import compute_digest, get_or_build_entry, hash_file
from plantcompress.console import track_progress
from plantcompress.errors import InputError, get_first_line

ARCHIVE_SUFFIXES = (".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz", ".rar", ".7z")
CONTENT_DIRECTORY = "content"
MAX_MEMBER_COUNT = 5_000_000
# Images barely compress. An archive that exceeds both limits is a decompression bomb.
MAX_COMPRESSION_RATIO = 100
MAX_UNCHECKED_BYTES = 100_000_000
ENCRYPTED_FLAG = 0x1


def find_enclosing_zip(path: Path) -> Path | None:
    """Return the .zip file that `path` is, or that it points into, as `leaves.zip/original` does."""
    return next(
        (part for part in (path, *path.parents) if part.suffix.lower() == ".zip" and part.is_file()), None
    )


def extract_zip(file: Path) -> Path:
    """Return the cache directory with the content of `file`. Only the first call extracts it."""

    def build_entry(directory: Path) -> None:
        content_directory = directory / CONTENT_DIRECTORY
        content_directory.mkdir(exist_ok=True)
        with _open_zip(file) as archive:
            members = archive.infolist()
            _check_members(file, members, free_bytes=shutil.disk_usage(directory).free)
            with track_progress(f"Extracting {file.name}", len(members)) as advance:
                for member in members:
                    member.filename = member.filename.replace("\\", "/")  # as PowerShell writes them
                    # `extract` removes `..` and drive names, and creates no symlinks.
                    archive.extract(member, content_directory)
                    advance(1)

    try:
        return get_or_build_entry("archive", compute_digest(hash_file(file)), build_entry) / CONTENT_DIRECTORY
    except (zipfile.BadZipFile, zlib.error, lzma.LZMAError, NotImplementedError, EOFError, OSError) as error:
        raise InputError(
            f"{file}: cannot extract the archive: {get_first_line(error)}. "
            "Download it again, or extract it with another tool and set data.path to the directory."
        ) from None


def _open_zip(file: Path) -> zipfile.ZipFile:
    try:
        # macOS and Linux write UTF-8 names without setting the flag that declares them.
        return zipfile.ZipFile(file, metadata_encoding="utf-8")
    except UnicodeDecodeError:
        return zipfile.ZipFile(file)


def _check_members(file: Path, members: list[zipfile.ZipInfo], free_bytes: int) -> None:
    """Raise `InputError` if `members` are encrypted or exceed a limit."""
    total_bytes = sum(member.file_size for member in members)
    if any(member.flag_bits & ENCRYPTED_FLAG for member in members):
        reason = "it is encrypted"
    elif len(members) > MAX_MEMBER_COUNT:
        reason = f"it has more than {MAX_MEMBER_COUNT:,} files"
    elif total_bytes > max(MAX_UNCHECKED_BYTES, MAX_COMPRESSION_RATIO * file.stat().st_size):
        reason = f"it expands to {total_bytes / 1e9:.2f} GB, over {MAX_COMPRESSION_RATIO} times its size"
    elif total_bytes > free_bytes:
        reason = f"it requires {total_bytes / 1e9:.2f} GB, but the cache has {free_bytes / 1e9:.2f} GB free"
    else:
        return
    raise InputError(f"{file}: cannot extract the archive: {reason}. Extract it and pass the directory.")
