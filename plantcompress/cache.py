"""A disk cache. Each entry is a directory, named by a hash of every input that determines its content."""

import functools
import hashlib
import json
import os
import re
import shutil
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

import platformdirs
import xxhash
from filelock import FileLock, Timeout

from plantcompress.console import log_debug, log_warning

PACKAGE_DIRECTORY = Path(__file__).parent
CHECKSUM_FILE = "seal.json"  # A stored name: existing entries are valid only if they have this file.
TEXT_FILE = "text"
ENTRY_NAME_PATTERN = re.compile(r"plantcompress-[a-z]+-[0-9a-f]{32}(\.partial)?")
READ_BLOCK_BYTES = 256 * 1024


def get_cache_directory() -> Path:
    """Return `$PLANTCOMPRESS_CACHE`, or else the platform's user cache directory."""
    return Path(os.environ.get("PLANTCOMPRESS_CACHE") or platformdirs.user_cache_dir("plantcompress"))


def compute_digest(*values: object) -> str:
    """Return the XXH3-128 hex digest of `values` as JSON. Other types are converted with `str`.

    Baselines and `model.json` store these digests, so the output must never change.
    """
    return xxhash.xxh3_128_hexdigest(json.dumps(values, sort_keys=True, default=str).encode())


def hash_file(path: Path | str) -> str:
    """Return the XXH3-128 hex digest of a file's content."""
    # `hashlib.file_digest` zero-fills a buffer per call, which is slower on small files such as images.
    hasher = xxhash.xxh3_128()
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123 - a Path for each image doubles the time
        while block := file.read(READ_BLOCK_BYTES):
            hasher.update(block)
    return hasher.hexdigest()


def compute_sha256(path: Path) -> str:
    """Return a file's SHA-256 hex digest. Reports identify models by it, since standard tools verify it."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_python_program(file: Path) -> str:
    """Hash a user's Python file and the Python files in its directory, which it may import."""
    files = [file, *sorted(file.parent.glob("*.py"))]
    return compute_digest([hash_file(source_file) for source_file in files])


@functools.cache
def hash_source_code(modules: tuple[str, ...], libraries: tuple[str, ...]) -> str:
    """Hash the files of `modules` and the versions of the installed distributions `libraries`.

    `modules` names packages or modules of plantcompress, such as "training" or "images". Packages are
    hashed recursively. Content is hashed, not the version, since all installs from git have one version.

    Raises:
        ValueError: A name in `modules` does not exist.
    """
    files = [file for module in modules for file in _list_source_files(module)]
    return compute_digest([hash_file(file) for file in files], [version(library) for library in libraries])


def _list_source_files(module: str) -> list[Path]:
    path = PACKAGE_DIRECTORY / module.replace(".", "/")
    module_file = path.with_suffix(".py")
    if module_file.is_file():
        return [module_file]
    files = sorted(file for file in _list_files(path) if "__pycache__" not in file.parts)
    if not files:
        raise ValueError(f'plantcompress has no package or module "{module}" to hash.')
    return files


def get_or_build_entry(kind: str, key: str, build: Callable[[Path], object]) -> Path:
    """Return the directory of the entry (`kind`, `key`), calling `build` if it is missing or corrupt.

    `build` fills a partial directory, which is renamed atomically when it returns. The files of an
    interrupted build are still in that directory at the next call, so that training can resume.
    """
    directory = get_cache_directory() / f"plantcompress-{kind}-{key}"
    with create_lock(directory.name):
        if _verify_checksums(directory):
            log_debug(f"Cache hit: {directory}")
            return directory
        if directory.exists():
            log_warning(f"Rebuilding a damaged cache entry ({kind}): its checksums do not match.")
            shutil.rmtree(directory)
        log_debug(f"Cache miss: {directory}")
        partial_directory = directory.with_suffix(".partial")
        partial_directory.mkdir(exist_ok=True)
        build(partial_directory)
        (partial_directory / CHECKSUM_FILE).write_text(json.dumps(_compute_checksums(partial_directory)))
        partial_directory.rename(directory)
    return directory


def get_or_compute_text(kind: str, key: str, compute: Callable[[], str]) -> str:
    """Return the string cached as the entry (`kind`, `key`), calling `compute` if there is none."""

    def write_text(directory: Path) -> None:
        (directory / TEXT_FILE).write_text(compute(), "utf-8")

    return (get_or_build_entry(kind, key, write_text) / TEXT_FILE).read_text("utf-8")


def find_entries(kind: str, key_prefix: str) -> list[Path]:
    """Return the complete entries of `kind` whose key starts with `key_prefix`, unlocked and unverified."""
    directories = get_cache_directory().glob(f"plantcompress-{kind}-{key_prefix}*")
    return [directory for directory in directories if not directory.suffix]


def create_lock(name: str) -> FileLock:
    """Return the inter-process lock `name`. The operating system releases it when its process exits."""
    directory = get_cache_directory() / "plantcompress-locks"
    directory.mkdir(parents=True, exist_ok=True)
    return FileLock(directory / name)


def get_cache_size() -> int:
    """Return the total size of all entries in bytes."""
    return sum(file.stat().st_size for directory in _list_entries() for file in _list_files(directory))


def clear_cache() -> None:
    """Remove all entries except those that another process has locked. Unrelated files are kept."""
    for directory in _list_entries():
        try:
            with create_lock(directory.stem).acquire(timeout=0):
                shutil.rmtree(directory)
        except Timeout:
            log_warning(f"Kept {directory.name}: a running process holds its lock.")


def _list_entries() -> list[Path]:
    paths = get_cache_directory().glob("plantcompress-*")
    return [path for path in paths if ENTRY_NAME_PATTERN.fullmatch(path.name) and not path.is_symlink()]


def _list_files(directory: Path) -> list[Path]:
    return [path for path in directory.rglob("*") if path.is_file()]


def _compute_checksums(directory: Path) -> dict[str, str]:
    files = [file for file in _list_files(directory) if file != directory / CHECKSUM_FILE]
    return {file.relative_to(directory).as_posix(): hash_file(file) for file in files}


def _verify_checksums(directory: Path) -> bool:
    try:
        expected_checksums = json.loads((directory / CHECKSUM_FILE).read_bytes())
        return bool(expected_checksums == _compute_checksums(directory))
    except FileNotFoundError, ValueError:
        return False
