"""Keep the paths outside a project out of its saved recipes, which people commit and share.

Such a path is saved as the reference `external://ID/NAME`, where NAME is its last component. The cache
directory maps each ID to the absolute path, so the recipe repeats on the machine that wrote it.
"""

import os
import re
from pathlib import Path, PurePath

from plantcompress.cache import compute_digest, create_lock, get_cache_directory

REFERENCE_PATTERN = re.compile(r"external://(?P<id>[0-9a-f]{8})/.*", re.DOTALL)
# This is not a cache entry, so `cache clear` keeps it.
REGISTRY_NAME = "plantcompress-paths"


def find_project_directory(output_directory: Path) -> Path:
    """Return the git repository, or else the working directory, that contains `output_directory`.

    `output_directory` is absolute, and is itself the result if neither contains it. A directory above the
    home directory is no project, since paths relative to it include the user name.
    """
    ancestors = [output_directory, *output_directory.parents]
    candidates = [directory for directory in ancestors if (directory / ".git").exists()]
    candidates += [directory for directory in ancestors if directory == Path.cwd()]
    home_ancestors = get_home_directory().resolve().parents
    return next((directory for directory in candidates if directory not in home_ancestors), output_directory)


def get_home_directory() -> Path:
    """Return the home directory. Unlike `Path.home`, this does not raise for a user who has none."""
    return Path(os.path.expanduser("~"))  # noqa: PTH111


def format_saved_path(path: PurePath, output_directory: PurePath, project_directory: PurePath) -> str:
    """Return the absolute `path` as the saved recipe in `output_directory` stores it.

    It is relative if that names no directory outside `project_directory`, and otherwise a reference.
    """
    if path.is_relative_to(project_directory) or output_directory.is_relative_to(path.parent):
        return path.relative_to(output_directory, walk_up=True).as_posix()
    path_id = compute_digest(str(path))[:8]
    with create_lock(REGISTRY_NAME):
        registry_file = _get_registry_file(path_id)
        registry_file.parent.mkdir(exist_ok=True)
        registry_file.write_bytes(os.fsencode(path))
    return f"external://{path_id}/{path.name}"


def is_path_reference(text: str) -> bool:
    """Return whether `text` has the form `external://ID/NAME`."""
    return REFERENCE_PATTERN.fullmatch(text) is not None


def resolve_path_reference(reference: str) -> str:
    """Return the absolute path of `reference`, or `reference` itself if this cache has no record of it."""
    registry_file = _get_registry_file(REFERENCE_PATTERN.sub(r"\g<id>", reference))
    if not registry_file.is_file():
        return reference
    with create_lock(REGISTRY_NAME):
        return os.fsdecode(registry_file.read_bytes()) or reference


def _get_registry_file(path_id: str) -> Path:
    return get_cache_directory() / REGISTRY_NAME / path_id
