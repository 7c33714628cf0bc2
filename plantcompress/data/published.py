"""Loaders for published datasets with a custom layout: PlantVillage and Pl@ntNet-300K."""

import json
import shutil
import zipfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

from plantcompress.cache import compute_digest, get_or_build_entry
from plantcompress.console import log_status
from plantcompress.data.directories import list_class_directories
from plantcompress.data.listing import DatasetListing
from plantcompress.data.samples import Sample, Split
from plantcompress.data.tables import read_csv_table
from plantcompress.errors import InputError, get_first_line

PLANTVILLAGE_REPOSITORY = "mohanty/PlantVillage"
PLANTVILLAGE_ARCHIVE = "data.zip"
PLANTVILLAGE_LEAF_MAP = "leaf_grouping/leaf-map.json"
PLANTVILLAGE_SPLIT_FILES: dict[Split, str] = {
    "train": "splits/color_train.txt",
    "test": "splits/color_test.txt",
}
# Classes whose name in the leaf map differs from their directory name.
LEAF_MAP_CLASS_ALIASES = {"Apple___Black_rot": "Apple_Frogeye Spot"}

PLANTNET_SPECIES_FILE = "species_metadata.csv"
PLANTNET_METADATA_FILE = "plantnet300K_metadata.csv"


def list_plantvillage() -> DatasetListing:
    """List PlantVillage with its published splits, grouped by leaf. The first call downloads it."""
    key = compute_digest(PLANTVILLAGE_REPOSITORY)
    directory = get_or_build_entry("download", key, _download_plantvillage)
    leaf_map = json.loads((directory / PLANTVILLAGE_LEAF_MAP).read_bytes())
    samples = []
    for split, split_file in PLANTVILLAGE_SPLIT_FILES.items():
        for line in (directory / split_file).read_text("utf-8").splitlines():
            relative_path = line.strip()
            if not relative_path:
                continue
            label, file_name = relative_path.split("/")[-2:]
            leaf_id = _find_leaf_id(leaf_map, label, file_name)
            samples.append(Sample(str(directory / relative_path), label, split, leaf_id))
    return DatasetListing(samples=samples, root=directory, layout="PlantVillage")


def list_plantnet(directory: Path, image_paths: list[str]) -> DatasetListing:
    """List the `image_paths` of Pl@ntNet-300K v2, labeled with species names and grouped by observation."""
    species_file = directory / PLANTNET_SPECIES_FILE
    class_names = _read_plantnet_class_names(species_file)
    observation_ids: dict[str, str] = {}
    metadata_file = directory / PLANTNET_METADATA_FILE
    if metadata_file.is_file():
        observation_ids = read_csv_table(metadata_file).build_mapping(["PN_hash"], ["PN_observation_id"])
    listing = list_class_directories(directory / "images", image_paths)
    unknown_labels = {sample.label for sample in listing.samples} - class_names.keys()
    if unknown_labels:
        raise InputError(f"{species_file}: no species_id matches the directory {min(unknown_labels)}.")
    samples = [
        sample._replace(label=class_names[sample.label], group=observation_ids.get(Path(sample.path).stem))
        for sample in listing.samples
    ]
    return replace(listing, samples=samples, layout="Pl@ntNet-300K")


def _find_leaf_id(leaf_map: dict[str, list[str]], label: str, file_name: str) -> str | None:
    """Return the `CLASS:::NUMBER` identifier of the physical leaf that an image shows, if it is known."""
    key = file_name.split("___")[-1].split("copy")[0].strip().lower()
    key = key.removesuffix(".jpg").removesuffix(".jpeg").removesuffix(".png").strip()
    # Keys are not unique across classes, so the identifier must also match the image's class.
    class_names = (label, LEAF_MAP_CLASS_ALIASES.get(label))
    for leaf_id in leaf_map.get(key, []):
        if leaf_id.split(":::")[0] in class_names:
            return leaf_id
    return None


def _download_plantvillage(directory: Path) -> None:
    from huggingface_hub import hf_hub_download

    log_status(f"Downloading {PLANTVILLAGE_REPOSITORY} (about 2 GB) to the cache.")
    for file_name in (PLANTVILLAGE_LEAF_MAP, *PLANTVILLAGE_SPLIT_FILES.values(), PLANTVILLAGE_ARCHIVE):
        try:
            hf_hub_download(PLANTVILLAGE_REPOSITORY, file_name, repo_type="dataset", local_dir=directory)
        except Exception as error:  # huggingface_hub propagates the exceptions of its HTTP library
            raise InputError(
                f"Could not download {file_name} from {PLANTVILLAGE_REPOSITORY}: {get_first_line(error)} "
                "Pass a local copy of the dataset with --data PATH."
            ) from None
    archive_file = directory / PLANTVILLAGE_ARCHIVE
    with zipfile.ZipFile(archive_file) as archive:
        color_images = [name for name in archive.namelist() if name.startswith("raw/color/")]
        archive.extractall(directory, color_images)
    archive_file.unlink()
    shutil.rmtree(directory / ".cache", ignore_errors=True)


def _read_plantnet_class_names(species_file: Path) -> dict[str, str]:
    """Map each class directory name to its species name, suffixed with the ID if the name is not unique."""
    species_names = read_csv_table(species_file).build_mapping(["species_id"], ["full_species"])
    name_counts = Counter(species_names.values())
    return {
        species_id.zfill(4): name if name_counts[name] == 1 else f"{name} ({species_id})"
        for species_id, name in species_names.items()
    }
