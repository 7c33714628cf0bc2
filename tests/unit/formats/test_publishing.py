"""Publishing never loses or overwrites a file that it does not own."""

import pytest
from helpers import REPOSITORY_ROOT, read_directory_files

from plantcompress.errors import InputError
from plantcompress.formats.publishing import publish_files

REPORT_TEXT = (REPOSITORY_ROOT / "tests/baseline/report.json").read_text("utf-8")
RECIPE_NAME = "quickstart"
FILES = {"models/int8/model.onnx": "model", "report.json": REPORT_TEXT}


def test_unchanged_results_are_not_archived(tmp_path):
    publish_files(tmp_path, RECIPE_NAME, FILES)
    publish_files(tmp_path, RECIPE_NAME, FILES)
    assert read_directory_files(tmp_path).keys() == FILES.keys()


@pytest.mark.parametrize(
    "new_files",
    [FILES | {"models/int8/model.onnx": "retrained"}, {"report.json": REPORT_TEXT}],
    ids=["changed", "removed"],
)
def test_replaced_results_are_archived(tmp_path, new_files):
    publish_files(tmp_path, RECIPE_NAME, FILES)
    previous_files = read_directory_files(tmp_path)
    publish_files(tmp_path, RECIPE_NAME, new_files)

    (archive_directory,) = (tmp_path / "earlier").iterdir()
    assert read_directory_files(archive_directory) == previous_files
    current_files = {
        path: content.decode()
        for path, content in read_directory_files(tmp_path).items()
        if not path.startswith("earlier/")
    }
    assert current_files == new_files


def test_results_of_another_recipe_are_not_replaced(tmp_path):
    publish_files(tmp_path, RECIPE_NAME, FILES)
    with pytest.raises(InputError, match="other-recipe"):
        publish_files(tmp_path, "other-recipe", FILES)


def test_unowned_file_is_not_overwritten(tmp_path):
    (tmp_path / "report.md").write_text("notes")
    with pytest.raises(InputError, match=r"report\.md"):
        publish_files(tmp_path, RECIPE_NAME, FILES | {"report.md": "rendered"})
    assert read_directory_files(tmp_path) == {"report.md": b"notes"}
