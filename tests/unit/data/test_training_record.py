"""A model's record of training images, applied to copied, resplit and grown data."""

import numpy as np
import pytest
from helpers import write_test_images
from PIL import Image

from plantcompress import InputError
from plantcompress.data.dataset_loading import open_dataset, open_evaluation_set, open_test_set
from plantcompress.data.training_record import read_training_record
from plantcompress.recipe.schema import DataSpec

IMAGE_SIZE = 32


def list_image_names(dataset, split):
    return {path.rpartition(".")[0] for path in dataset.list_relative_paths(split)}


def write_transformed_copies(paths, directory):
    """Copy `paths` with their class directories: resized, in varying orientations, as JPEG."""
    for index, path in enumerate(paths):
        (directory / path.parent.name).mkdir(parents=True, exist_ok=True)
        image = Image.open(path).resize((80, 64)).transpose(Image.Transpose(index % 7))
        image.save(directory / path.parent.name / f"{path.stem}.jpg", quality=90)
    return DataSpec(path=str(directory))


@pytest.fixture
def paths(tmp_path):
    return write_test_images(tmp_path / "data", "ab", 30)


@pytest.fixture
def dataset(tmp_path, paths):
    return open_dataset(DataSpec(path=str(tmp_path / "data"), split_seed=5), IMAGE_SIZE)


@pytest.fixture
def record(tmp_path, dataset):
    dataset.create_training_record().write(tmp_path / "record.npz")
    return read_training_record(tmp_path / "record.npz")


def test_transformed_copies_keep_their_recorded_splits(tmp_path, paths, dataset, record):
    spec = write_transformed_copies(paths, tmp_path / "copies")
    expected_names = list_image_names(dataset, "test")
    assert list_image_names(open_evaluation_set(spec, IMAGE_SIZE, [record]), "test") == expected_names
    assert list_image_names(open_evaluation_set(spec, IMAGE_SIZE, []), "test") != expected_names


def test_test_set_excludes_copies_of_training_images(tmp_path, paths, dataset, record):
    test_set = open_test_set(
        write_transformed_copies(paths, tmp_path / "copies"), IMAGE_SIZE, records=[record]
    )
    assert list_image_names(test_set, "test") == list_image_names(dataset, "val") | list_image_names(
        dataset, "test"
    )
    assert test_set.summarize().trained_on_left_out == len(dataset.split_indices["train"])


def test_grown_data_with_another_seed_keeps_earlier_splits(tmp_path, dataset, record):
    write_test_images(tmp_path / "data", "abc", 10, start=30)
    grown = open_dataset(DataSpec(path=str(tmp_path / "data")), IMAGE_SIZE, [record])
    for split in dataset.split_indices:
        assert list_image_names(grown, split) > list_image_names(dataset, split)


def test_new_image_in_the_group_of_a_training_image_is_not_scored(tmp_path, paths, dataset, record):
    train_paths = dataset.list_relative_paths("train")
    new_paths = write_test_images(tmp_path / "data", "a", len(train_paths), start=30)
    rows = [f"{path},{path[0]},{index}" for index, path in enumerate(train_paths)]
    rows += [f"a/{path.name},a,{index}" for index, path in enumerate(new_paths)]
    (tmp_path / "data/groups.csv").write_text("\n".join(["path,label,group", *rows]))
    with pytest.raises(InputError, match="no test images"):
        open_evaluation_set(DataSpec(path=str(tmp_path / "data/groups.csv")), IMAGE_SIZE, [record])


def test_absent_record_is_incomplete_and_a_corrupt_one_is_rejected(tmp_path, record):
    assert record.is_complete
    assert not read_training_record(tmp_path / "absent.npz").is_complete
    file = tmp_path / "record.npz"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(InputError, match=r"record\.npz"):
        read_training_record(file)
    np.savez(file, image_ids=np.zeros(3))
    with pytest.raises(InputError, match=r"record\.npz"):
        read_training_record(file)
