"""Layout detection on the forms in which datasets are published, and the refusal of accidental classes."""

import csv
import json
import os
import random
import zipfile
from contextlib import suppress
from pathlib import Path

import pytest
from helpers import write_test_images

from plantcompress import InputError
from plantcompress.data.sources import list_dataset
from plantcompress.recipe.schema import DataSpec

AB_SAMPLES = ["1.jpg a", "2.jpg b"]
AB_SPLIT_SAMPLES = ["1.jpg a train", "2.jpg b train", "3.jpg a test"]


def write_files(directory, images, text_files=None):
    """Create the space-separated `images` as empty files, which suffices for listing, and `text_files`."""
    for name, content in (dict.fromkeys(images.split(), "") | (text_files or {})).items():
        file = directory / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")


def list_path(path, **spec_values):
    return list_dataset(DataSpec(path=str(path), **spec_values))


def format_samples(listing):
    """Return "FILE_NAME LABEL [SPLIT] [GROUP]" for each sample, sorted."""
    assert all(Path(sample.path).is_file() for sample in listing.samples)
    return sorted(" ".join(filter(None, (Path(path).name, *values))) for path, *values in listing.samples)


def create_label_studio_task(image, choices):
    return {
        "data": {"image": image},
        "annotations": [{"result": [{"value": {"choices": choices}}]}],
        "predictions": [{"result": [{"value": {"choices": ["predicted"]}}]}],
    }


# Each layout: its images, its text files, and the expected samples.
LAYOUTS = {
    "doubled-wrapper": ("x/x/data/a/1.jpg x/x/data/b/2.jpg x/cover.png", {"docs/a.md": ""}, AB_SAMPLES),
    "doubled-splits": ("train/train/a/1.jpg train/train/b/2.jpg test/images/a/3.jpg", {}, AB_SPLIT_SAMPLES),
    "split-suffixes": ("TrainingSet/a/1.jpg TrainingSet/b/2.jpg testset/a/3.jpg", {}, AB_SPLIT_SAMPLES),
    "split-prefixes": (
        "seg_train/a/1.jpg seg_train/b/2.jpg seg_test/a/3.jpg seg_pred/4.jpg",
        {},
        AB_SPLIT_SAMPLES,
    ),
    "split-inside-class": ("a/train/1.jpg b/train/2.jpg a/test/3.jpg", {}, AB_SPLIT_SAMPLES),
    "augmented-split": (
        "train/a/1.jpg train/b/2.jpg test/a/3.jpg train_augmented/a/4.jpg val_old/a/5.jpg",
        {},
        AB_SPLIT_SAMPLES,
    ),
    "class-with-split-word": ("soil_test/1.jpg b/2.jpg", {}, ["1.jpg soil_test", "2.jpg b"]),
    "flat-test": ("train/a/1.jpg train/b/2.jpg test/3.jpg", {}, AB_SPLIT_SAMPLES[:2]),
    "flat-test-beside-wrapper": (
        "x/x/train/a/1.jpg x/x/train/b/2.jpg test/test/3.jpg",
        {},
        AB_SPLIT_SAMPLES[:2],
    ),
    "missing-group": ("1.jpg 2.jpg", {"x.csv": "path,label,group\n1.jpg,a,NA\n2.jpg,b,#N/A"}, AB_SAMPLES),
    "placeholder-test": ("train/a/1.jpg train/b/2.jpg test/unknown/3.jpg", {}, AB_SPLIT_SAMPLES[:2]),
    "no-label-directory": ("a/1.jpg b/2.jpg no_label/3.jpg Unlabeled/4.jpg", {}, AB_SAMPLES),
    "run-directory": (
        "a/1.jpg b/2.jpg runs/chain/report.png",
        {"runs/chain/report.json": "{}", "runs/chain/predictions.csv": "path,label\na/1.jpg,b"},
        AB_SAMPLES,
    ),
    "crops-with-equal-conditions": (
        "apple/ok/1.jpg apple/ill/2.jpg Grapes/ok/3.jpg Grapes/ill/4.jpg",
        {},
        ["1.jpg apple/ok", "2.jpg apple/ill", "3.jpg Grapes/ok", "4.jpg Grapes/ill"],
    ),
    "manifest": (
        "a/1.jpg b/2.jpg b/3.jpg",
        {"manifest.csv": "file,set,group\n1.jpg,train,p\n2.jpg,test,q"},
        ["1.jpg a train p", "2.jpg b test q", "3.jpg b"],
    ),
    "stale-table": ("a/1.jpg b/2.jpg", {"old.csv": "path,label\n1.jpg,a\n2.jpg,a"}, AB_SAMPLES),
    "batch-directories": (
        "part1/1.jpg part1/2.jpg part2/3.jpg",
        {"meta.csv": "image_id,label\n1,a\n2,b\n3,a"},
        [*AB_SAMPLES, "3.jpg a"],
    ),
    "kaggle-class-map": (
        "train_images/1.jpg train_images/2.jpg test_images/1.jpg",
        {
            "train.csv": "image_id,label\n1.jpg,0\n2.jpg,1.0",
            "sample_submission.csv": "image_id,label\n1.jpg,0",
            "map.json": {"0": "a", "1": "b"},
        },
        AB_SPLIT_SAMPLES[:2],
    ),
    "kaggle-one-hot": (
        "images/1.jpg images/2.jpg images/3.jpg",
        {"train.csv": "image_id,a,b\n1,1,0\n2,0,1", "test.csv": "image_id\n3"},
        AB_SPLIT_SAMPLES[:2],
    ),
    "roboflow-classes": (
        "train/1.jpg train/2.jpg train/4.jpg test/3.jpg",
        {
            "train/_classes.csv": "filename, Unlabeled, a, b\n1.jpg, 0, 1, 0\n2.jpg, 0, 0, 1\n4.jpg, 1, 0, 0",
            "test/_classes.csv": "filename, a, b\n3.jpg, 1, 0",
        },
        AB_SPLIT_SAMPLES,
    ),
    "hugging-face-jsonl": (
        "data/train/1.jpg data/train/2.jpg data/test/3.jpg",
        {
            "data/train/metadata.jsonl": '{"file":"1.jpg","label":"a"}\n{"file":"2.jpg","label":"b"}',
            "data/test/metadata.jsonl": {"file_name": "3.jpg", "label": ["a"]},
        },
        AB_SPLIT_SAMPLES,
    ),
    "edge-impulse": (
        "training/1.jpg training/2.jpg testing/3.jpg",
        {
            "info.labels": {
                "version": 1,
                "files": [
                    {
                        "path": f"{split}/{n}.jpg",
                        "category": split,
                        "label": {"type": "label", "label": label},
                    }
                    for n, split, label in [(1, "training", "a"), (2, "training", "b"), (3, "testing", "a")]
                ],
            }
        },
        AB_SPLIT_SAMPLES,
    ),
    "label-studio-json": (
        "photos/1.jpg photos/2.jpg photos/3.jpg",
        {
            "export.json": [
                create_label_studio_task("/data/upload/1/0a1b2c3d-1.jpg", ["a"]),
                create_label_studio_task("/data/local-files/?d=photos%2F2.jpg", ["b"]),
                create_label_studio_task("/data/upload/1/3.jpg", []),
            ]
        },
        AB_SAMPLES,
    ),
    "cvat-xml": (
        "images/1.jpg images/2.jpg",
        {
            "annotations.xml": '<annotations><image name="1.jpg"><tag label="a"/></image>'
            '<image name="2.jpg"><tag label="b"/></image></annotations>'
        },
        AB_SAMPLES,
    ),
    "text-lists": (
        "images/1.jpg images/2.jpg images/3.jpg",
        {"train.txt": "1.jpg a\n2.jpg b\n", "test.txt": "3.jpg a\n", "README.txt": "Leaves, 2024"},
        AB_SPLIT_SAMPLES,
    ),
    "other-machine": (
        "photos/1.jpg photos/2.jpg",
        {"meta/rows.csv": "Photo URL,Disease\nC:\\Users\\x\\DCIM\\1.JPG,a\n/home/x/photos/2.jpg,b"},
        AB_SAMPLES,
    ),
    "headerless": ("1.jpg 2.jpg", {"labels.csv": "1.jpg,a\n2.jpg,b"}, AB_SAMPLES),
    "json-mapping": ("1.jpg 2.jpg", {"labels.json": {"1.jpg": "a", "2.jpg": "b"}}, AB_SAMPLES),
    "set-column": (
        "1.jpg 2.jpg 3.jpg",
        {"rows.csv": "path,label,set\n1.jpg,a,train\n2.jpg,b,Training\n3.jpg,a,test"},
        AB_SPLIT_SAMPLES,
    ),
    "set-column-without-splits": (
        "1.jpg 2.jpg",
        {"x.csv": "path,label,set\n1.jpg,a,A\n2.jpg,b,B"},
        AB_SAMPLES,
    ),
}

# Each layout: its images, its text files, and a pattern of the key or the term that the error must contain.
REFUSED_LAYOUTS = {
    "parallel-trees": ("raw/a/1.jpg raw/b/2.jpg aug/a/3.jpg aug/b/4.jpg", {}, r"data\.path"),
    "nested-copy": ("a/1.jpg b/2.jpg small/a/1.jpg small/b/2.jpg", {}, r"data\.path"),
    "parallel-splits": ("x/train/a/1.jpg x/train/b/2.jpg y/train/a/1.jpg y/train/b/2.jpg", {}, r"data\.path"),
    "parallel-crop": ("mango/a/1.jpg mango/b/2.jpg aug/a/3.jpg aug/b/4.jpg", {}, r"data\.path"),
    "one-hot-typo": ("1.jpg", {"x.csv": "id,a,b,c\n1,1,0,0\n1,1,0,0\n1,1,0,0\n1,0,0,l"}, r"x\.csv:5"),
    "coco": (
        "train/1.jpg",
        {"train/x.json": {"images": [{"file_name": "1.jpg"}], "annotations": [{"category_id": 1}]}},
        "Bounding boxes",
    ),
    "incomplete-class-names": (
        "1.jpg 2.jpg",
        {"train.csv": "path,label\n1.jpg,0\n2.jpg,1", "labels.csv": "label,name\n0,a"},
        r"labels\.csv",
    ),
    "masks": ("images/1.jpg masks/1.png", {}, "masks"),
    "multi-label-words": ("1.jpg 2.jpg 3.jpg", {"x.csv": "path,label\n1,a\n2,b\n3,a b"}, "multi-label"),
    "multi-label-list": ("1.jpg", {"x.csv": "path,label\n1.jpg,\"['a', 'b']\""}, "multi-label"),
    "multi-label-one-hot": ("1.jpg 2.jpg", {"x.csv": "path,a,b\n1.jpg,1,1\n2.jpg,0,1"}, "multi-label"),
    "multi-label-rows": ("1.jpg 2.jpg", {"x.csv": "id,label\n1,a\n1,b\n2,a\n2,b"}, "multi-label"),
    "two-label-columns": ("1.jpg", {"x.csv": "path,species,disease\n1.jpg,a,b"}, r"data\.columns"),
    "ambiguous-name": ("i/x/1.jpg i/y/1.jpg", {"train.csv": "path,label\n1.jpg,a\n"}, r"data\.root"),
    "two-tables": ("1.jpg", {"x.csv": "path,label\n1.jpg,a", "y.csv": "path,label\n1.jpg,b"}, r"data\.path"),
    "unrelated-directories": (
        "north/1.jpg north/2.jpg south/3.jpg",
        {"x.csv": "path,label\n1.jpg,a\n2.jpg,b\n3.jpg,a"},
        r"data\.path",
    ),
    "invalid-split-table": (
        "1.jpg 2.jpg",
        {"train.csv": "path,label\n1.jpg,a", "val.csv": "path,label\n2.jpg,a,b"},
        r"val\.csv:2",
    ),
    "invalid-manifest": ("a/1.jpg b/2.jpg", {"x.csv": "path,split\n1.jpg,trian"}, r"x\.csv:2"),
    "spreadsheet": ("1.jpg", {"labels.xlsx": ""}, r"labels\.xlsx"),
    "nested-archive": ("", {"rust.zip": ""}, r"rust\.zip"),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_layout_yields_its_samples_and_accounts_for_every_image(tmp_path, name):
    images, text_files, expected_samples = LAYOUTS[name]
    write_files(tmp_path, images, text_files)
    listing = list_path(tmp_path)
    assert format_samples(listing) == expected_samples
    sample_paths = {sample.path for sample in listing.samples}
    for image in images.split():
        path = tmp_path / image
        is_skipped = str(path) in listing.skipped or str(path.parent) in listing.skipped
        assert is_skipped != (str(path) in sample_paths)


@pytest.mark.parametrize("name", REFUSED_LAYOUTS)
def test_ambiguous_or_unsupported_layout_is_refused(tmp_path, name):
    images, text_files, expected_pattern = REFUSED_LAYOUTS[name]
    write_files(tmp_path, images, text_files)
    with pytest.raises(InputError) as error:
        list_path(tmp_path)
    error.value.args = (str(error.value).replace(str(tmp_path), ""),)
    assert error.match(expected_pattern)


def write_label_table(directory, labels):
    names = [f"{index}.jpg" for index in range(len(labels))]
    write_files(directory, " ".join(names))
    with (directory / "labels.csv").open("w", encoding="utf-8", newline="") as stream:
        csv.writer(stream).writerows([("path", "label"), *zip(names, labels, strict=True)])


@pytest.mark.parametrize(
    ("labels", "expected_labels"),
    [
        (["Rust", "rust", "rust\u200b", "rust.", "Leaf_Spot", "leaf spot"], ["rust"] * 4 + ["leaf spot"] * 2),
        (["1", "1.0", "1.5", "-1", "10"], ["1", "1", "1.5", "-1", "10"]),
        (["#N/A", "", "NaN", "NA", "None", "unknown"], ["None", "unknown"]),
        (["Na", "K", "+", "-", "Pepper, bell", "Pepper"], ["Na", "K", "+", "-", "Pepper, bell", "Pepper"]),
    ],
    ids=["spelling", "numbers", "missing-values", "distinct"],
)
def test_label_variants_are_merged_and_missing_values_skipped(tmp_path, labels, expected_labels):
    write_label_table(tmp_path, labels)
    listing = list_path(tmp_path)
    assert [sample.label for sample in listing.samples] == expected_labels
    assert len(listing.skipped) == len(labels) - len(expected_labels)


def test_labels_in_data_classes_are_kept_as_written(tmp_path):
    labels = ["AA", "Aa", "NA", "AA Aa"]
    write_label_table(tmp_path, labels)
    assert [sample.label for sample in list_path(tmp_path, classes=labels).samples] == labels


def test_class_names_merge_parallel_trees(tmp_path):
    write_files(tmp_path, "x/a/1.jpg x/b/2.jpg y/a/3.jpg y/b/4.jpg")
    listing = list_path(tmp_path, class_names={"x/a": "a", "y/a": "a", "x/b": "b", "y/b": "b"})
    assert format_samples(listing) == [*AB_SAMPLES, "3.jpg a", "4.jpg b"]


@pytest.mark.parametrize("class_map", [["a", "b"], {"b": 1, "a": 0}, {"id2label": {"0": "a", "1": "b"}}])
def test_json_class_map_names_directories(tmp_path, class_map):
    write_files(tmp_path, "0/1.jpg 1/2.jpg", {"map.json": class_map})
    assert format_samples(list_path(tmp_path, class_names=str(tmp_path / "map.json"))) == AB_SAMPLES


def test_missing_file_is_not_replaced_by_a_namesake(tmp_path):
    write_files(tmp_path, "a/1.jpg b/2.jpg b/3.jpg", {"x.csv": "path,label\n/x/a/1.jpg,a\n/x/a/2.jpg,a"})
    assert [Path(sample.path).is_file() for sample in list_path(tmp_path / "x.csv").samples] == [True, False]


@pytest.mark.parametrize(
    ("images", "text_files"),
    [
        ("fold0/train/a/2.jpg fold1/train/a/1.jpg fold1/test/b/2.jpg", {}),
        (
            "1.jpg 2.jpg",
            {
                "train_fold0.csv": "path,label\n2.jpg,b",
                "train_fold1.csv": "path,label\n1.jpg,a",
                "test_fold1.csv": "path,label\n2.jpg,b",
            },
        ),
        ("1.jpg 2.jpg", {"x.csv": "path,label,kfold\n1.jpg,a,0\n2.jpg,b,1"}),
        ("1.jpg 2.jpg", {"x.csv": "id,label,fold,split\n1,a,0,test\n2,b,0,train\n1,a,1,train\n2,b,1,test"}),
    ],
    ids=["directories", "files", "column", "repeated-rows"],
)
def test_data_fold_selects_a_fold(tmp_path, images, text_files):
    write_files(tmp_path, images, text_files)
    listing = list_path(tmp_path, fold=1)
    assert listing.fold == 1
    assert format_samples(listing) == ["1.jpg a train", "2.jpg b test"]
    with pytest.raises(InputError, match=r"data\.fold"):
        list_path(tmp_path, fold=7)


def test_data_fold_is_refused_without_folds(tmp_path):
    write_files(tmp_path, "a/1.jpg b/2.jpg")
    with pytest.raises(InputError, match=r"data\.fold"):
        list_path(tmp_path, fold=0)


def test_unreadable_directory_is_skipped(tmp_path, monkeypatch):
    write_files(tmp_path, "a/1.jpg b/2.jpg lost+found/3.jpg")
    scandir = os.scandir

    def deny_lost_and_found(path):
        if Path(path).name == "lost+found":
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", deny_lost_and_found)
    listing = list_path(tmp_path)
    assert format_samples(listing) == AB_SAMPLES
    assert list(listing.skipped) == [str(tmp_path / "lost+found")]


def test_zip_is_extracted_inside_the_cache(tmp_path, isolated_cache):
    file = tmp_path / "leaves.zip"
    with zipfile.ZipFile(file, "w") as archive:
        for name in ("x/raw/a/1.jpg", "x\\raw\\b\\2.jpg", "x/aug/a/3.jpg", "../../x/aug/b/4.jpg"):
            archive.writestr(name, "")
    with pytest.raises(InputError, match=r"leaves\.zip.x.raw"):
        list_path(file)
    listing = list_path(file / "x/raw")
    assert format_samples(listing) == AB_SAMPLES
    assert (listing.root.parent / "aug/b/4.jpg").is_file()


@pytest.mark.parametrize("is_truncated", [True, False], ids=["truncated", "bomb"])
def test_invalid_zip_is_refused(tmp_path, isolated_cache, monkeypatch, is_truncated):
    monkeypatch.setattr("plantcompress.data.archives.MAX_UNCHECKED_BYTES", 1000)
    file = tmp_path / "leaves.zip"
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a/1.jpg", bytes(1_000_000))
    if is_truncated:
        file.write_bytes(file.read_bytes()[:-30])
    with pytest.raises(InputError, match=r"leaves\.zip"):
        list_path(file / "a")


def test_audit_reports_the_layout_and_skipped_files(run_cli, tmp_path):
    write_test_images(tmp_path, ["train/a", "train/b", "test/a"], 3)
    manifest = "path,group\ntrain/a/0.png,plant\ntest/a/0.png,plant"
    write_files(tmp_path, "train/a/0.cr2", {"manifest.csv": manifest})
    result = run_cli("audit", tmp_path, "--json")
    report = result.parse_json()
    assert report["columns"] == {"path": "path", "group": "group"}
    assert report["groups_across_splits"] == ["plant"]
    assert list(report["skipped"]) == [str(tmp_path / "train/a/0.cr2")]
    assert report["layout"] in result.stderr


@pytest.mark.parametrize("delimiter", ",;\t")
def test_random_labels_survive_a_csv_round_trip(tmp_path, delimiter):
    rng = random.Random(0)
    write_files(tmp_path, "1.jpg")
    file = tmp_path / "labels.csv"
    for _ in range(100):
        label = "x" + "".join(rng.choices("ab,;\"'é葉=", k=rng.randrange(8)))
        with file.open("w", encoding=rng.choice(["utf-8", "utf-8-sig"]), newline="") as stream:
            csv.writer(stream, delimiter=delimiter).writerows([("path", "label"), ("1.jpg", label)])
        assert format_samples(list_path(file)) == [f"1.jpg {label}"]


@pytest.mark.parametrize(
    "name",
    ["manifest", "kaggle-class-map", "roboflow-classes", "label-studio-json", "cvat-xml", "text-lists"],
)
def test_mutated_table_is_listed_or_raises_input_error(tmp_path, name):
    images, text_files, _ = LAYOUTS[name]
    write_files(tmp_path, images, text_files)
    contents = {tmp_path / file: (tmp_path / file).read_bytes() for file in text_files}
    tokens = [b"", b"\0", b"\xff", b"\n", b"\r", b",", b";", b'"', b"[", b"{", b"/", b"..", b"1", b"x" * 300]
    rng = random.Random(0)
    listed_count = 0
    for _ in range(100):
        file = rng.choice(list(contents))
        content = bytearray(contents[file])
        for _ in range(rng.randint(1, 3)):
            start = rng.randrange(len(content) + 1)
            content[start : start + rng.randrange(4)] = rng.choice(tokens)
        file.write_bytes(content)
        with suppress(InputError):
            assert all(sample.label for sample in list_path(tmp_path).samples)
            listed_count += 1
    assert listed_count > 0
