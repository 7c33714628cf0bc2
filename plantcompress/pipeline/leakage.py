"""Write each model's record of training images, and apply the records of existing models to a dataset."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from plantcompress.cache import compute_digest, get_or_build_entry, hash_file
from plantcompress.console import log_warning
from plantcompress.data.dataset import Dataset
from plantcompress.data.dataset_loading import open_evaluation_set
from plantcompress.data.splits import TRAIN
from plantcompress.data.training_record import (
    ABSENT_RECORD,
    TrainingRecord,
    create_record,
    merge_records,
    read_training_record,
)
from plantcompress.formats.run_directory import ModelDirectory
from plantcompress.pipeline.graph import Node
from plantcompress.recipe.schema import DataSpec, LoadSpec

ABSENT_RECORD_NOTE = (
    f"The record of its training images ({ModelDirectory.TRAINING_RECORD_NAME}) is absent, for it or for a "
    "model that it derives from, so the scored images may include training images."
)


def read_loaded_records(nodes: Iterable[Node]) -> list[TrainingRecord]:
    """Return the records of the models that the `load` stages among `nodes` read."""
    return [read_training_record(source.training_record_file) for source in _list_loaded_sources(nodes)]


def create_combined_record(nodes: Sequence[Node], dataset: Dataset) -> TrainingRecord:
    """Return the record of the images that any of `nodes` has seen, in this run or before it was loaded."""
    loaded_records = [_read_source_record(source, dataset) for source in _list_loaded_sources(nodes)]
    if all(isinstance(node.spec, LoadSpec) for node in nodes):
        return merge_records(loaded_records)
    records = [dataset.create_training_record()]
    records += [record.select_training_images() for record in loaded_records]
    if dataset.unlabeled and _uses_unlabeled_images(nodes):
        records.append(create_record(dataset.unlabeled.image_index, dataset.unlabeled.indices, TRAIN))
    return merge_records(records)


def get_or_build_record_file(node: Node, dataset: Dataset) -> Path:
    """Return the cached record file of the model of `node`, which covers its parents and teachers."""
    nodes = _list_lineage(node)
    source_files = [
        file
        for source in _list_loaded_sources(nodes)
        for file in (source.training_record_file, source.metadata_file)
    ]
    cache_key = compute_digest(
        [hash_file(file) if file.is_file() else None for file in source_files],
        isinstance(node.spec, LoadSpec),
        dataset.cache_key,
        dataset.unlabeled.cache_key if dataset.unlabeled and _uses_unlabeled_images(nodes) else None,
        hash_file(__file__),
    )

    def build_record_entry(directory: Path) -> None:
        create_combined_record(nodes, dataset).write(ModelDirectory(directory).training_record_file)

    return ModelDirectory(get_or_build_entry("record", cache_key, build_record_entry)).training_record_file


def list_lineage_notes(node: Node, dataset: Dataset) -> list[str]:
    """Return the note for a model that derives from one without a record, and warn at its `load` stage."""
    sources = _list_loaded_sources(_list_lineage(node))
    if all(_read_source_record(source, dataset).is_complete for source in sources):
        return []
    if isinstance(node.spec, LoadSpec):
        log_warning(f"{node.name}: {ABSENT_RECORD_NOTE}")
    return [ABSENT_RECORD_NOTE]


def list_file_notes(model_file: Path) -> list[str]:
    """Return the note for scoring `model_file` without a complete record in its directory, if it applies."""
    return [] if read_training_record(_get_record_file(model_file)).is_complete else [ABSENT_RECORD_NOTE]


def open_evaluation_dataset(data_spec: DataSpec, image_size: int, model_files: Sequence[Path]) -> Dataset:
    """Open the test split of `data_spec`, without the training images of any of `model_files`."""
    records_by_digest = {}
    for model_file in model_files:
        record_file = _get_record_file(model_file)
        record = read_training_record(record_file)
        if not record.is_complete:
            log_warning(f"{model_file}: {ABSENT_RECORD_NOTE}")
        if record_file.is_file():
            # The models of one run usually have the same record.
            records_by_digest[hash_file(record_file)] = record
    return open_evaluation_set(data_spec, image_size, list(records_by_digest.values()))


def _get_record_file(model_file: Path) -> Path:
    return ModelDirectory(model_file.resolve().parent).training_record_file


def _list_lineage(node: Node) -> list[Node]:
    """Return `node` and its transitive parents and teachers, each once."""
    nodes = {node.name: node}
    pending_nodes = [node]
    while pending_nodes:
        for dependency in pending_nodes.pop().dependencies:
            if dependency.name not in nodes:
                nodes[dependency.name] = dependency
                pending_nodes.append(dependency)
    return list(nodes.values())


def _list_loaded_sources(nodes: Iterable[Node]) -> list[ModelDirectory]:
    """Return the distinct `weights` of the `load` stages. A checkpoint file is a directory with no files."""
    paths = {Path(str(node.spec.weights)): None for node in nodes if isinstance(node.spec, LoadSpec)}
    return [ModelDirectory(path) for path in paths]


def _read_source_record(source: ModelDirectory, dataset: Dataset) -> TrainingRecord:
    """Return the record of a loaded model. Without its file, `model.json` may still identify `dataset`."""
    if source.training_record_file.is_file():
        return read_training_record(source.training_record_file)
    if source.metadata_file.is_file() and source.read_metadata().training_data == dataset.splits_fingerprint:
        return dataset.create_training_record()
    return ABSENT_RECORD


def _uses_unlabeled_images(nodes: Iterable[Node]) -> bool:
    return any(node.teacher or node.kind == "pretrain" for node in nodes)
