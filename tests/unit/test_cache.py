"""Digests, source hashing and the life cycle of a cache entry."""

from pathlib import Path

import pytest

from plantcompress import cache

ENTRY_KEY = "0" * 32


@pytest.fixture
def package_directory(tmp_path, monkeypatch):
    """A source tree that replaces the plantcompress package for `hash_source_code`."""
    for name in ("images.py", "training/loop.py", "training/nested/losses.py", "pruning/pruner.py"):
        file = tmp_path / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"# {name}")
    monkeypatch.setattr(cache, "PACKAGE_DIRECTORY", tmp_path)
    return tmp_path


def hash_uncached(*modules, libraries=()):
    return cache.hash_source_code.__wrapped__(modules, libraries)


@pytest.mark.parametrize(
    ("values", "expected_digest"),
    [
        ((), "39347ff402b6c53d831154110e30ac6a"),
        (("a", 1, 2.5, None, True), "c22b78066098fcfbf1519237c2f53672"),
        (({"b": [1, 2], "a": "é"},), "2ba8a166ed42286516843ff53b0f4c6a"),
        ((Path("x/y"),), "87bed0779c8a75c05fdb6ddfb26726cd"),
    ],
)
def test_compute_digest_matches_released_fingerprints(values, expected_digest):
    assert cache.compute_digest(*values) == expected_digest


def test_hash_file_matches_the_released_digest_across_read_blocks(tmp_path):
    file = tmp_path / "content"
    file.write_bytes(bytes(range(256)) * 2000)
    assert file.stat().st_size > cache.READ_BLOCK_BYTES
    assert cache.hash_file(file) == "7467d0a77655fc0e5d90bc7b3dfdf1cb"


@pytest.mark.parametrize(
    ("module", "edited_file"),
    [
        ("images", "images.py"),
        ("training", "training/loop.py"),
        ("training", "training/nested/losses.py"),
        ("training", "training/nested/added.safetensors"),
        ("training.loop", "training/loop.py"),
    ],
)
def test_source_hash_changes_with_a_file_of_the_module(package_directory, module, edited_file):
    original_hash = hash_uncached(module)
    (package_directory / edited_file).write_text("edited")
    assert hash_uncached(module) != original_hash


@pytest.mark.parametrize("edited_file", ["pruning/pruner.py", "training/__pycache__/loop.pyc"])
def test_source_hash_ignores_other_packages_and_bytecode(package_directory, edited_file):
    original_hash = hash_uncached("training")
    file = package_directory / edited_file
    file.parent.mkdir(exist_ok=True)
    file.write_text("edited")
    assert hash_uncached("training") == original_hash


def test_source_hash_changes_with_a_library_version(package_directory, monkeypatch):
    original_hash = hash_uncached("images", libraries=("pillow",))
    monkeypatch.setattr(cache, "version", lambda library: "0.0")
    assert hash_uncached("images", libraries=("pillow",)) != original_hash


@pytest.mark.parametrize("module", ["missing", "removed"])
def test_source_hash_rejects_a_module_without_source_files(package_directory, module):
    bytecode_directory = package_directory / "removed" / "__pycache__"
    bytecode_directory.mkdir(parents=True)
    (bytecode_directory / "module.pyc").touch()
    with pytest.raises(ValueError, match=module):
        hash_uncached("training", module)


def test_program_hash_changes_with_a_sibling_module(package_directory):
    program_file = package_directory / "images.py"
    original_hash = cache.hash_python_program(program_file)
    (package_directory / "layers.py").write_text("edited")
    assert cache.hash_python_program(program_file) != original_hash


def test_text_is_computed_only_once(isolated_cache):
    assert cache.get_or_compute_text("test", ENTRY_KEY, lambda: "first") == "first"
    assert cache.get_or_compute_text("test", ENTRY_KEY, lambda: "second") == "first"


def test_interrupted_build_keeps_its_files_for_the_next_build(isolated_cache):
    def write_and_interrupt(directory):
        (directory / "checkpoint").write_text("epoch 1")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cache.get_or_build_entry("test", ENTRY_KEY, write_and_interrupt)
    entry_directory = cache.get_or_build_entry("test", ENTRY_KEY, lambda directory: None)
    assert (entry_directory / "checkpoint").read_text() == "epoch 1"


def test_clear_cache_keeps_a_locked_entry(isolated_cache):
    locked_directory = cache.get_or_build_entry("locked", ENTRY_KEY, lambda directory: None)
    unlocked_directory = cache.get_or_build_entry("unlocked", ENTRY_KEY, lambda directory: None)
    with cache.create_lock(locked_directory.name):
        cache.clear_cache()
    assert locked_directory.exists()
    assert not unlocked_directory.exists()
