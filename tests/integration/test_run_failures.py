"""Interrupted runs, full disks, changed data and conflicting output directories."""

import errno
import json
import os
import resource
import shutil
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import (
    create_test_image,
    read_directory_files,
    start_cli_process,
    wait_for_checkpoint,
    write_recipe,
)

import plantcompress
from plantcompress.errors import InputError, WeightsDownloadError
from plantcompress.formats.publishing import publish_files

SIGINT_EXIT_CODE = 130


def write_train_recipe(directory, data_directory, epochs):
    text = f"""
    data: {{path: {data_directory}, image_size: 32}}
    stages: [{{train: {{arch: leafnet, width: 0.25, epochs: {epochs}}}}}]
    """
    return write_recipe(directory, text)


def restore_default_sigint_handler():
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def test_interrupted_and_killed_runs_resume_to_identical_files(dataset_directory, tmp_path, monkeypatch):
    recipe_file = write_train_recipe(tmp_path, dataset_directory, epochs=12)
    plantcompress.run(recipe_file, out=tmp_path / "reference")
    cache_directory = tmp_path / "cache"
    monkeypatch.setenv("PLANTCOMPRESS_CACHE", str(cache_directory))
    arguments = ["run", recipe_file, "--out", tmp_path / "out"]

    interrupted = start_cli_process(*arguments, preexec_fn=restore_default_sigint_handler)
    checkpoint_time = wait_for_checkpoint(interrupted, cache_directory)
    interrupted.send_signal(signal.SIGINT)
    _, stderr = interrupted.communicate()
    assert interrupted.returncode == SIGINT_EXIT_CODE
    assert "Traceback" not in stderr

    # Two runs share the cache: the one that holds the lock is killed, and the waiting one resumes its work.
    killed = start_cli_process(*arguments)
    wait_for_checkpoint(killed, cache_directory, after=checkpoint_time)
    killed.send_signal(signal.SIGSTOP)
    waiting = start_cli_process(*arguments)
    first_status_line = waiting.stderr.readline()
    killed.kill()
    killed.communicate()
    _, stderr = waiting.communicate()
    assert waiting.returncode == 0, first_status_line + stderr
    # Only the status line distinguishes a resumed run from a restarted one.
    assert "resum" in stderr
    assert read_directory_files(tmp_path / "out/models") == read_directory_files(
        tmp_path / "reference/models"
    )


def test_full_disk_is_an_input_error_and_leaves_no_complete_entry(dataset_directory, isolated_cache):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    process = start_cli_process("audit", dataset_directory, preexec_fn=limit_file_size)
    _, stderr = process.communicate()
    assert process.returncode == 2
    assert "PLANTCOMPRESS_CACHE" in stderr
    assert "Traceback" not in stderr
    assert [path.suffix for path in isolated_cache.glob("*-pixels-*")] == [".partial"]

    stdout, _ = start_cli_process("audit", dataset_directory, "--json").communicate()
    assert json.loads(stdout)["photos"] == 480


def test_free_space_is_checked_before_images_are_decoded(
    run_cli, dataset_directory, isolated_cache, monkeypatch
):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    assert "PLANTCOMPRESS_CACHE" in run_cli("audit", dataset_directory).get_input_error()


def test_full_disk_while_publishing_keeps_the_previous_results(
    run_directory, recipe_file, run_cli, tmp_path, monkeypatch
):
    def raise_disk_full(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    output_directory = shutil.copytree(run_directory, tmp_path / "out")
    arguments = ["run", recipe_file, "--out", output_directory, "--only", "teacher"]
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "copyfile", raise_disk_full)
        assert os.strerror(errno.ENOSPC) in run_cli(*arguments).get_input_error()
    assert read_directory_files(run_directory).items() <= read_directory_files(output_directory).items()
    assert run_cli(*arguments).exit_code == 0


def test_read_only_data_is_unmodified_and_changed_data_misses_the_cache(
    dataset_directory, tmp_path, isolated_cache
):
    data_directory = shutil.copytree(dataset_directory, tmp_path / "data")
    recipe_file = write_train_recipe(tmp_path, data_directory, epochs=0)

    def run_and_count_cached_models():
        plantcompress.run(recipe_file, out=tmp_path / "out")
        return len(list(isolated_cache.glob("plantcompress-model-*")))

    def set_directory_modes(mode):
        for directory in (data_directory, *data_directory.iterdir()):
            directory.chmod(mode)

    set_directory_modes(0o555)
    assert run_and_count_cached_models() == 1
    assert run_and_count_cached_models() == 1
    assert read_directory_files(data_directory) == read_directory_files(dataset_directory)
    set_directory_modes(0o755)

    file = data_directory / "rust/0000.jpg"
    original_stat = file.stat()
    create_test_image(seed=0, size=96).save(file)
    os.utime(file, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    assert run_and_count_cached_models() == 2
    file.rename(data_directory / "blight/moved.jpg")
    assert run_and_count_cached_models() == 3


def test_output_never_overwrites_a_user_file(run_cli, recipe_file, tmp_path):
    user_file = tmp_path / "report.md"
    user_file.write_text("user data")
    for output_path in (tmp_path, user_file):
        assert str(user_file) in run_cli("run", recipe_file, "--out", output_path).get_input_error()
    assert read_directory_files(tmp_path) == {"report.md": b"user data"}


def test_output_never_overwrites_the_run_of_another_recipe(run_cli, run_directory, recipe_file):
    error = run_cli("run", recipe_file, "--out", run_directory, "--set", "name=other").get_input_error()
    assert '"tiny"' in error
    assert '"other"' in error


def test_run_directory_cannot_reference_files_outside_itself(run_cli, run_directory, recipe_file, tmp_path):
    output_directory = shutil.copytree(run_directory, tmp_path / "out")
    outside_directory = tmp_path / "outside"
    symlink = output_directory / "models/int8"
    symlink.rename(outside_directory)
    symlink.symlink_to(outside_directory)
    assert str(symlink) in run_cli("run", recipe_file, "--out", output_directory).get_input_error()

    report_file = output_directory / "report.json"
    report_file.write_text(report_file.read_text().replace('"int8"', '"../../outside"'))
    error = run_cli("check", output_directory, "--save-baseline", tmp_path / "baseline").get_input_error()
    assert str(report_file) in error
    assert read_directory_files(outside_directory) == read_directory_files(run_directory / "models/int8")


def test_interrupted_publishing_can_be_repeated(run_directory, tmp_path, monkeypatch):
    files = {name: run_directory / name for name in read_directory_files(run_directory)}
    original_replace = Path.replace
    moved_paths = []

    def replace_five_files(source, target):
        if len(moved_paths) == 5:
            raise InterruptedError
        moved_paths.append(original_replace(source, target))

    with monkeypatch.context() as patch, pytest.raises(InterruptedError):
        patch.setattr(Path, "replace", replace_five_files)
        publish_files(tmp_path, "tiny", files)
    assert not (tmp_path / "report.json").exists()
    publish_files(tmp_path, "tiny", files)
    assert read_directory_files(tmp_path) == read_directory_files(run_directory)


def test_invalid_data_path_keeps_the_previous_results(run_directory, run_cli, tmp_path):
    output_directory = shutil.copytree(run_directory, tmp_path / "out")
    file = write_recipe(tmp_path, "name: tiny\ndata: {path: missing}\nstages: [{train: {arch: leafnet}}]")
    assert str(tmp_path / "missing") in run_cli("run", file, "--out", output_directory).get_input_error()
    assert read_directory_files(output_directory) == read_directory_files(run_directory)


def test_diverging_loss_is_an_input_error_that_names_lr(dataset_directory, tmp_path):
    recipe_file = write_train_recipe(tmp_path, dataset_directory, epochs=3)
    with pytest.raises(InputError, match="`lr`") as error_info:
        plantcompress.run(recipe_file, out=tmp_path / "out", overrides={"train.lr": 1e30})
    # The check of the exported model's outputs also names `lr`, but training must stop before it.
    assert any(Path(entry.path).parent.name == "training" for entry in error_info.traceback)


def test_failed_download_names_the_architecture_and_the_weights_key(dataset_directory, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    recipe_file = write_recipe(tmp_path, "stages: [{train: {arch: resnet10t}}]")
    with pytest.raises(WeightsDownloadError, match="resnet10t") as error_info:
        plantcompress.run(recipe_file, data=dataset_directory, out=tmp_path / "out")
    assert "`weights" in str(error_info.value)
