"""Splitting, deduplication and validation of datasets on disk."""

import shutil

import numpy as np
import pytest
from helpers import create_test_image, write_test_images
from PIL import Image

from plantcompress import InputError
from plantcompress.data import pixel_cache
from plantcompress.data.dataset_loading import open_dataset, open_test_set
from plantcompress.images import decode_image
from plantcompress.recipe.schema import DataSpec


def open_directory(directory, image_size=32, **spec_values):
    return open_dataset(DataSpec(path=str(directory), **spec_values), image_size)


def get_split_by_path(dataset):
    paths = dataset.image_index.paths
    return {paths[index]: split for split, indices in dataset.split_indices.items() for index in indices}


def test_missing_val_split_is_taken_from_train_and_classes_match_by_name(tmp_path):
    write_test_images(tmp_path, ["train/a", "train/b", "train/c", "test/a", "test/c"])
    dataset = open_directory(tmp_path)
    assert dataset.summarize().counts["test"] == [12, 0, 12]
    val_paths = [path for path, split in get_split_by_path(dataset).items() if split == "val"]
    assert val_paths
    assert all(path.startswith(str(tmp_path / "train")) for path in val_paths)


def test_training_duplicates_of_test_images_are_excluded_and_counted(tmp_path):
    paths = write_test_images(tmp_path, ["test/a", "test/b", "val/a", "train/a", "train/b"])
    shutil.copy(paths[0], tmp_path / "train/b/copy.png")
    Image.open(paths[1]).resize((120, 120)).save(tmp_path / "train/a/resized copy.jpg")
    dataset = open_directory(tmp_path)
    assert dataset.summarize().duplicates_left_out == 2
    assert len(dataset.split_indices["train"]) == 24
    assert len(open_directory(tmp_path, keep_duplicates=True).split_indices["train"]) == 26


def test_near_duplicates_share_a_split(tmp_path):
    paths = write_test_images(tmp_path, "ab", 40)
    for path in paths:
        Image.open(path).save(path.with_suffix(".jpg"), quality=90)
    split_by_path = get_split_by_path(open_directory(tmp_path))
    for path in paths:
        assert split_by_path[str(path)] == split_by_path[str(path.with_suffix(".jpg"))]


def test_fingerprint_depends_on_contents_but_not_on_file_names(tmp_path):
    paths = write_test_images(tmp_path, "ab")
    original_fingerprint = open_directory(tmp_path).summarize().fingerprint
    paths[0].rename(paths[0].with_name("zz.png"))
    assert open_directory(tmp_path).summarize().fingerprint == original_fingerprint
    create_test_image(5).save(paths[1])
    assert open_directory(tmp_path).summarize().fingerprint != original_fingerprint


def test_unreadable_file_is_excluded_and_reported(tmp_path):
    paths = write_test_images(tmp_path, "ab", 20)
    paths[0].write_bytes(paths[0].read_bytes()[:-400])
    dataset = open_directory(tmp_path)
    [message] = dataset.summarize().unreadable
    assert message.startswith("a/0.png")
    assert set(get_split_by_path(dataset)) == {str(path) for path in paths[1:]}


def test_class_with_no_readable_image_raises_input_error(tmp_path):
    write_test_images(tmp_path, "ab", 20)
    (tmp_path / "c").mkdir()
    (tmp_path / "c/empty.jpg").touch()
    with pytest.raises(InputError, match=r'"c".*empty\.jpg'):
        open_directory(tmp_path)


def test_unreadable_fraction_above_limit_raises_input_error(tmp_path):
    paths = write_test_images(tmp_path, "ab", 20)
    for path in paths[:3]:
        path.write_bytes(b"")
    with pytest.raises(InputError, match="5%"):
        open_directory(tmp_path)


def test_train_images_are_stored_with_crop_headroom(tmp_path):
    write_test_images(tmp_path, "ab")
    train_images = open_directory(tmp_path, image_size=32).get_train_images()
    assert train_images.read_images(slice(1)).shape == (1, 40, 40, 3)


def test_unlabeled_images_exclude_duplicates_of_val_and_test(tmp_path):
    labeled_directory = tmp_path / "labeled"
    unlabeled_directory = tmp_path / "unlabeled"
    labeled_paths = write_test_images(labeled_directory, ["a", "b"])
    distinct_paths = write_test_images(unlabeled_directory, ["nested/directory"], count=5)
    for index, path in enumerate(labeled_paths):
        Image.open(path).save(unlabeled_directory / f"{index}.jpg", quality=95)
    (unlabeled_directory / "corrupt.jpg").write_bytes(b"x")
    dataset = open_directory(labeled_directory, unlabeled=str(unlabeled_directory))
    assert len(dataset.unlabeled.get_images()) == len(distinct_paths) + len(dataset.split_indices["train"])
    assert dataset.cache_key == open_directory(labeled_directory).cache_key


def test_flipped_and_rotated_copies_share_a_split(tmp_path):
    paths = write_test_images(tmp_path, "ab")
    for path in paths:
        for transposition in Image.Transpose:
            Image.open(path).transpose(transposition).save(f"{path}.{transposition.name}.jpg", quality=92)
    split_by_path = get_split_by_path(open_directory(tmp_path))
    assert len(split_by_path) == 8 * len(paths)
    for path, split in split_by_path.items():
        assert split == split_by_path[path.partition(".png")[0] + ".png"]


@pytest.mark.parametrize(
    ("given_split", "copy_split"), [("test", "train"), ("val", "train"), ("test", "val")]
)
def test_copy_of_a_predefined_image_is_in_no_other_split(tmp_path, given_split, copy_split):
    write_test_images(tmp_path, ["train/a", "train/b"])
    given_paths = write_test_images(tmp_path, [f"{given_split}/a"], count=30)
    (tmp_path / copy_split / "a").mkdir(parents=True, exist_ok=True)
    for path in given_paths:
        shutil.copy(path, tmp_path / copy_split / "a" / f"duplicate-{path.name}")
    dataset = open_directory(tmp_path)
    assert not any("/duplicate-" in path for path in get_split_by_path(dataset))
    assert dataset.summarize().duplicates_left_out == len(given_paths)


def test_groups_that_cross_predefined_splits_are_counted(tmp_path):
    rows = ["path,label,split,group"]
    for path in write_test_images(tmp_path, "ab"):
        split = "test" if int(path.stem) >= 9 else "train"
        rows.append(f"{path},{path.parent.name},{split},{path.parent.name}{int(path.stem) // 2}")
    (tmp_path / "samples.csv").write_text("\n".join(rows))
    assert open_directory(tmp_path / "samples.csv").summarize().groups_across_splits == 2


def test_misspelled_class_map_label_is_rejected(tmp_path):
    write_test_images(tmp_path / "data", ["blight", "other", "rust"], count=2)
    spec = DataSpec(path=str(tmp_path / "data"))
    class_map = tmp_path / "map.csv"
    class_map.write_text("label,maps_to\nBlight,a\nrust,b\n")
    assert open_test_set(spec, 32, str(class_map)).classes == ["a", "b"]
    class_map.write_text("label,maps_to\nblight,a\nrsut,b\n")
    with pytest.raises(InputError, match=r'"rsut".*"rust"'):
        open_test_set(spec, 32, str(class_map))


def test_negatives_exclude_copies_of_labeled_images(tmp_path):
    labeled_paths = write_test_images(tmp_path / "labeled", "ab")
    write_test_images(tmp_path, ["negatives"], count=5)
    Image.open(labeled_paths[0]).rotate(180).save(tmp_path / "negatives/copy.jpg", quality=95)
    dataset = open_directory(tmp_path / "labeled", negatives=str(tmp_path / "negatives"))
    assert len(dataset.negatives.get_images()) == 5


def test_with_image_size_equals_opening_at_that_size(tmp_path):
    write_test_images(tmp_path, "ab")
    resized = open_directory(tmp_path, image_size=64).with_image_size(32)
    assert resized.cache_key == open_directory(tmp_path, image_size=32).cache_key
    assert resized.get_train_images().read_images(slice(1)).shape == (1, 40, 40, 3)


def test_only_new_images_and_corrupt_rows_are_decoded(tmp_path, isolated_cache, monkeypatch):
    def read_all_images():
        dataset = open_directory(tmp_path / "data")
        subsets = [dataset.get_train_images(), dataset.get_eval_images("test", 32)]
        return np.concatenate([subset.read_images(slice(None)).ravel() for subset in subsets])

    def record_decoding(path, image_size):
        decoded_paths.add(path)
        return decode_image(path, image_size)

    old_paths = write_test_images(tmp_path / "data", "ab", 30)
    read_all_images()
    pixels = np.load(open_directory(tmp_path / "data").get_train_images().storage.file, mmap_mode="r+")
    pixels[0, 0, 0] ^= 1
    pixels.flush()
    new_paths = write_test_images(tmp_path / "data", "a", 3, start=30)
    decoded_paths = set()
    monkeypatch.setattr(pixel_cache, "decode_image", record_decoding)
    reused_pixels = read_all_images()
    assert decoded_paths == {str(path) for path in [old_paths[0], *new_paths]}
    shutil.rmtree(isolated_cache)
    assert np.array_equal(reused_pixels, read_all_images())
