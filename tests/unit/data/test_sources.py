"""Listing samples from directories, CSV files and published datasets."""

import json
import shutil
import zipfile
from collections import Counter
from pathlib import Path

import pytest
from helpers import create_test_image, write_test_images

from plantcompress import InputError
from plantcompress.data.samples import Sample
from plantcompress.data.sources import list_samples
from plantcompress.recipe.schema import DataSpec


def count_samples(path, **spec_values):
    """Return the number of samples by (split, label)."""
    samples = list_samples(DataSpec(path=str(path), **spec_values))
    return Counter((sample.split, sample.label) for sample in samples)


def test_extracted_archive_with_split_aliases_and_nested_classes_is_listed(tmp_path):
    directories = ["Train/apple", "Train/apple/diseased", "VALIDATION/apple", "test/apple/diseased"]
    write_test_images(tmp_path / "archive", directories, 2)
    write_test_images(tmp_path, ["__MACOSX/archive"], 1)
    assert count_samples(tmp_path) == {
        ("train", "apple"): 2,
        ("train", "apple/diseased"): 2,
        ("val", "apple"): 2,
        ("test", "apple/diseased"): 2,
    }


@pytest.mark.parametrize(
    "csv_text",
    [
        "path,label,split\na/0.png,a,train\nb/0.png,b é,val\n",
        "\ufeffPath; LABEL ;Split\r\n\r\na\\0.png ; a;Train\r\n;;\r\nb\\0.png;b e\u0301;valid\r\n",
        '"split"\t"label"\t"path"\n"train"\t"a"\t"./a/0.png"\nvalidation\tb\xa0é\tb/0.png',
        "sep=;\npath;label;split\na/0.png;a;train\nb/0.png;b é;val\n",
        "Survey 2026,,\n,,\npath,label,split\na/0.png,a,train\nb/0.png,b é,val\n",
    ],
    ids=["comma", "bom-semicolon-crlf", "tab-quoted", "sep-line", "title-row"],
)
def test_csv_dialects_yield_the_same_samples(tmp_path, csv_text):
    train_path, val_path = write_test_images(tmp_path, "ab", 1)
    csv_file = tmp_path / "samples.csv"
    csv_file.write_bytes(csv_text.encode())
    expected = [Sample(str(train_path), "a", "train"), Sample(str(val_path), "b é", "val")]
    assert list_samples(DataSpec(path=str(csv_file))) == expected


@pytest.mark.parametrize(
    ("csv_content", "expected_pattern"),
    [
        pytest.param(b"path,kind\na/0.png,a", r"data\.columns", id="unknown-column"),
        pytest.param(b"path,label\na/0.png,", r"samples\.csv:2:.*label", id="empty-label"),
        pytest.param(b"path,label\na/0.png,Pepper, bell", r"samples\.csv:2:", id="extra-cell"),
        pytest.param(b"path,label,split\na/0.png,a,trian", r'samples\.csv:2:.*"train"', id="unknown-split"),
        pytest.param(b"path,label\nb/0.png,a", r"data\.root", id="missing-images"),
        pytest.param(b"path,label\na/0.png,\xe9", r"samples\.csv:.*UTF-8", id="latin-1"),
    ],
)
def test_invalid_csv_error_names_the_location_or_key(tmp_path, csv_content, expected_pattern):
    write_test_images(tmp_path, "a", 1)
    csv_file = tmp_path / "samples.csv"
    csv_file.write_bytes(csv_content)
    with pytest.raises(InputError, match=expected_pattern):
        count_samples(csv_file)


def test_root_columns_class_names_and_classes_are_applied(tmp_path):
    write_test_images(tmp_path, ["files"], 3)
    csv_file = tmp_path / "samples.csv"
    csv_file.write_text("id,kind\n0.png,0\n1.png,1\n2.png,2\n")
    counts = count_samples(
        csv_file,
        root=str(tmp_path / "files"),
        columns={"path": "ID", "label": "kind"},
        class_names=["x", "y", "z"],
        classes=["x", "z"],
    )
    assert counts == {(None, "x"): 1, (None, "z"): 1}


def test_deepweeds_layout_uses_one_fold_and_species_names(tmp_path):
    write_test_images(tmp_path, ["images"], 3)
    labels_directory = tmp_path / "labels"
    labels_directory.mkdir()
    (labels_directory / "labels.csv").write_text(
        "Filename,Label,Species\n0.png,0,Lantana\n1.png,1,Other\n2.png,0,Lantana\n"
    )
    for split, row in {"train": "0.png,0", "val": "1.png,1", "test": "2.png,0"}.items():
        for fold in range(2):
            (labels_directory / f"{split}_subset{fold}.csv").write_text(f"Filename,Label\n{row}\n")
    assert count_samples(tmp_path) == {("train", "Lantana"): 1, ("val", "Other"): 1, ("test", "Lantana"): 1}


def test_plantnet_directories_map_to_species_names(tmp_path):
    write_test_images(tmp_path / "images", ["train/0000", "train/0001", "test/0001"], 1)
    species_file = tmp_path / "species_metadata.csv"
    species_file.write_text('species_id,full_species\n0,Lactuca virosa L.\n1,"Acer, sp."\n')
    assert count_samples(tmp_path) == {
        ("train", "Lactuca virosa L."): 1,
        ("train", "Acer, sp."): 1,
        ("test", "Acer, sp."): 1,
    }


def write_plantvillage_repository(directory):
    """Write a four-image mock of the PlantVillage repository."""
    train_paths = [
        "raw/color/Apple___Black_rot/x___JR 1.JPG",
        "raw/color/Apple___Black_rot/y___JR 1 copy 2.jpg",
        "raw/color/Corn/z___JR 1.JPG",
    ]
    test_path = "raw/color/Corn/w.png"
    text_files = {
        "splits/color_train.txt": "\n".join(train_paths),
        "splits/color_test.txt": f"{test_path}\n",
        "leaf_grouping/leaf-map.json": json.dumps({"jr 1": ["Corn:::7", "Apple_Frogeye Spot:::2"]}),
    }
    for name, text in text_files.items():
        file = directory / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    image_file = directory / "image.png"
    create_test_image(0).save(image_file)
    with zipfile.ZipFile(directory / "data.zip", "w") as archive:
        for path in [*train_paths, test_path]:
            archive.write(image_file, path)


def test_plantvillage_is_downloaded_once_and_grouped_by_leaf(tmp_path, isolated_cache, monkeypatch):
    repository_directory = tmp_path / "repository"
    write_plantvillage_repository(repository_directory)
    download_calls = []

    def download_from_directory(repo_id, filename, repo_type, local_dir):
        download_calls.append((repo_id, repo_type))
        destination = local_dir / filename
        destination.parent.mkdir(exist_ok=True)
        shutil.copy(repository_directory / filename, destination)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download_from_directory)
    samples = list_samples(DataSpec(path="plantvillage"))

    assert [(sample.split, sample.group) for sample in samples] == [
        ("train", "Apple_Frogeye Spot:::2"),
        ("train", "Apple_Frogeye Spot:::2"),
        ("train", "Corn:::7"),
        ("test", None),
    ]
    assert all(Path(sample.path).is_file() for sample in samples)
    assert list_samples(DataSpec(path="plantvillage")) == samples
    assert download_calls == [("mohanty/PlantVillage", "dataset")] * 4
