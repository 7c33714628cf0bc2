"""Recovering from damaged cache entries, and clearing the cache."""

from pathlib import Path

import pytest

from plantcompress.cache import compute_digest, get_or_build_entry


def get_test_entry():
    def write_file(directory):
        (directory / "file").write_text("original")

    return get_or_build_entry("test", compute_digest(1), write_file)


def overwrite_file(file):
    file.write_text("modified")


@pytest.mark.parametrize("corrupt_file", [overwrite_file, Path.unlink])
def test_corrupted_entry_is_rebuilt(isolated_cache, corrupt_file):
    corrupt_file(get_test_entry() / "file")
    assert (get_test_entry() / "file").read_text() == "original"


def test_cache_clear_removes_only_cache_entries(run_cli, isolated_cache):
    entry = get_test_entry()
    (isolated_cache / "plantcompress-notes").mkdir()
    (isolated_cache / "thesis.txt").write_text("user data")
    assert str(isolated_cache) in run_cli("cache", "clear").stdout
    assert not entry.exists()
    assert (isolated_cache / "plantcompress-notes").exists()
    assert (isolated_cache / "thesis.txt").exists()
