"""The `audit` command."""

import shutil

from helpers import write_test_images
from PIL import Image, ImageOps


def test_audit_reports_duplicates_and_unreadable_files(run_cli, tmp_path):
    paths = write_test_images(tmp_path, ["test/a", "test/b", "val/a", "train/a", "train/b"], 30)
    exact_duplicate = tmp_path / "train/b/copy.png"
    shutil.copy(paths[0], exact_duplicate)
    near_duplicate = tmp_path / "test/a/reencoded.jpg"
    Image.open(paths[1]).save(near_duplicate)
    empty_file = tmp_path / "train/a/empty.jpg"
    empty_file.touch()

    report = run_cli("audit", tmp_path, "--json").parse_json()

    assert report["duplicates"] == [
        {
            "paths": [str(paths[0]), str(exact_duplicate)],
            "labels": ["a", "b"],
            "splits": ["test", "train"],
            "exact": True,
            "across_splits": True,
            "two_labels": True,
        },
        {
            "paths": [str(paths[1]), str(near_duplicate)],
            "labels": ["a", "a"],
            "splits": ["test", "test"],
            "exact": False,
            "across_splits": False,
            "two_labels": False,
        },
    ]
    assert report["photos"] == len(paths) + 3
    assert list(report["unreadable"]) == [str(empty_file)]
    assert report["counts"]["b"] == {"train": 31, "val": 0, "test": 30}
    assert report["background"]["telling"] is False


def test_audit_detects_background_bias(run_cli, tmp_path, monkeypatch):
    for path in write_test_images(tmp_path, ["grey", "tan"], 50):
        ImageOps.expand(Image.open(path), border=3, fill=path.parent.name).save(path)
    background = run_cli("audit", tmp_path, "--json").parse_json()["background"]
    assert background["accuracy"] == 1
    assert background["telling"] is True

    text_result = run_cli("audit", tmp_path)
    assert text_result.exit_code == 0
    assert "100.0%" in text_result.stdout
    assert f"{background['chance']:.1%}" in text_result.stdout

    # The same measurements produce no warning when they are below the significance margin.
    monkeypatch.setattr("plantcompress.data.audit.MIN_ACCURACY_MARGIN", 1)
    assert len(run_cli("audit", tmp_path).stdout) < len(text_result.stdout)
