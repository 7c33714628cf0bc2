"""Atomic writes that respect other files, and the early check of an output directory."""

import errno
import os
import tempfile

import pytest
from helpers import REPOSITORY_ROOT, read_directory_files

from plantcompress.errors import InputError
from plantcompress.formats.output_files import write_output_files
from plantcompress.formats.publishing import check_output_directory
from plantcompress.formats.run_directory import RunDirectory


def is_own_file(file):
    return file.read_bytes().startswith(b"own")


def test_own_and_empty_files_are_replaced_with_their_permissions(tmp_path):
    (tmp_path / "a").write_text("own 1")
    (tmp_path / "a").chmod(0o640)
    (tmp_path / "empty").touch()
    write_output_files({tmp_path / "a": "é", tmp_path / "empty": b"2", tmp_path / "new/b": "3"}, is_own_file)
    assert read_directory_files(tmp_path) == {"a": "é".encode(), "empty": b"2", "new/b": b"3"}
    assert (tmp_path / "a").stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize("name", ["user", "link", "user/child", "."])
def test_nothing_is_written_if_one_path_is_taken(tmp_path, name):
    (tmp_path / "user").write_text("user data")
    (tmp_path / "link").symlink_to("user")
    previous_files = read_directory_files(tmp_path)
    with pytest.raises(InputError):
        write_output_files({tmp_path / "new": "own", tmp_path / name: "own"}, is_own_file)
    assert read_directory_files(tmp_path) == previous_files


def test_full_disk_keeps_every_previous_file(tmp_path, monkeypatch):
    write_output_files({tmp_path / "a": "own 1", tmp_path / "b": "own 1"}, is_own_file)

    def fail_on_large_file(descriptor):
        if os.fstat(descriptor).st_size > 100:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fail_on_large_file)
    with pytest.raises(OSError) as error_info:
        write_output_files({tmp_path / "a": "own 2", tmp_path / "b": bytes(101)}, is_own_file)
    assert error_info.value.filename == str(tmp_path / "b")
    assert read_directory_files(tmp_path) == {"a": b"own 1", "b": b"own 1"}


def test_pipe_is_written_in_place(tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_output_files({pipe: "text"}, is_own_file)
        assert reader.read() == b"text"


@pytest.mark.parametrize("read_only_name", [".", "models"])
def test_unwritable_run_directory_is_rejected(tmp_path, monkeypatch, read_only_name):
    # Permission bits do not restrict the root user, so the failure is simulated.
    def create_file(dir):
        if dir == tmp_path / read_only_name:
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        return tempfile.NamedTemporaryFile(dir=dir)

    (tmp_path / "models").mkdir()
    monkeypatch.setattr(tempfile, "TemporaryFile", create_file)
    with pytest.raises(InputError, match=os.strerror(errno.EACCES)):
        check_output_directory(tmp_path, "recipe", ["models/a/model.onnx"])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_report_redirected_by_powershell_is_readable(tmp_path, encoding):
    stored_run = RunDirectory(REPOSITORY_ROOT / "tests/stored/format-1")
    (tmp_path / "report.json").write_text(stored_run.report_file.read_text("utf-8"), encoding)
    assert RunDirectory(tmp_path).read_report() == stored_run.read_report()
