"""Run a frozen network over a dataset once, and cache its outputs for linear probes and for students."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext
from functools import cached_property, partial
from itertools import batched, chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from torch import Tensor, nn

from plantcompress import cache
from plantcompress.concurrency import map_in_threads
from plantcompress.console import log_status, track_progress
from plantcompress.data.storage import ImageSubset, IndexArray, MemmapArray, create_array_file
from plantcompress.errors import InputError
from plantcompress.models.head import capture_input, find_head
from plantcompress.models.model import Model
from plantcompress.training.augmentation import AugmentationParams, apply_augmentation
from plantcompress.training.checkpoint import hash_tensors
from plantcompress.training.device import DeviceContext
from plantcompress.training.distributed import DistributedContext, run_on_all_ranks
from plantcompress.training.int8_encoder import (
    SAMPLE_IMAGE_COUNT,
    Int8Encoder,
    convert_to_int8,
    should_use_int8,
)

ARRAY_FILE = "values.npy"
ENCODER_FILE = "encoder.onnx"
CPU_PIXELS_PER_BATCH = 32 * 128 * 128
GPU_PIXELS_PER_BATCH = 16 * CPU_PIXELS_PER_BATCH
MIN_BATCH_SIZE = 8
# Dynamic quantization derives its ranges from a whole batch, so this must not depend on the machine.
INT8_BATCH_SIZE = 8

type BatchFunction = Callable[[slice], Tensor]
"""Computes the outputs for a slice of the images."""
type ShardFunction = Callable[[DistributedContext], Iterator[list[Tensor]]]
"""Yields one rank's outputs for each round of `_list_rounds`."""


class FeatureCache:
    """The penultimate features and the logits of `model` on `images`, whose cache key is `images_key`.

    The key of the features omits the head's weights, so a linear probe that becomes a teacher reuses them.
    On a CPU, a costly encoder runs as int8 in ONNX Runtime. A subclass caches other features by overriding
    `extract_features` and `combine_features`.
    """

    def __init__(
        self,
        model: Model,
        images: ImageSubset,
        images_key: str,
        device_context: DeviceContext,
        description: str,
    ) -> None:
        self.model = model
        self.images = images
        self.device_context = device_context
        self.description = description
        head_name = find_head(model.network.cpu(), model.create_example_input())
        self.head = model.network.get_submodule(head_name) if head_name else None
        self.cache_key = cache.compute_digest(_hash_encoder(model, head_name), images_key, device_context)

    def get_features(self, view: AugmentationParams) -> MemmapArray:
        """Return the head's input on `view`, float16 [image count, ...]. Without a head, the logits."""
        if self._int8_file is None:
            key = cache.compute_digest(self.cache_key, view)
            compute_outputs = partial(self._map_in_torch, partial(self._compute_features, view))
        else:
            key = cache.compute_digest(self.cache_key, view, self._int8_file.parent.name)
            compute_outputs = partial(self._map_in_onnxruntime, self._int8_file, view)
        return self._get_or_compute_array(key, compute_outputs, np.float16)

    def get_logits(self, features: MemmapArray) -> MemmapArray:
        """Return the logits, float32 [image count, class count], for a result of `get_features`."""
        head = nn.Identity() if self.head is None else self.head
        key = cache.compute_digest(features.file.parent.name, hash_tensors(head.state_dict()))
        compute_outputs = partial(self._map_in_torch, partial(self._compute_logits, head, features))
        return self._get_or_compute_array(key, compute_outputs, np.float32)

    def extract_features(self, inputs: Tensor) -> tuple[Tensor, ...]:
        """Run the network on normalized `inputs`. This is the part that is converted to int8."""
        if self.head is None:
            return (self.model.network(inputs),)
        with capture_input(self.head) as head_inputs:
            self.model.network(inputs)
        return (head_inputs[0],)

    def combine_features(self, features: tuple[Tensor, ...]) -> Tensor:
        """Return the rows to cache, [batch, ...], for a result of `extract_features`."""
        return features[0]

    @cached_property
    def _int8_file(self) -> Path | None:
        """The cached int8 encoder, or None if the network runs in torch."""
        if not should_use_int8(self.model, len(self.images), self.device_context):
            return None

        def build_entry(directory: Path) -> None:
            inputs = self._load_inputs(AugmentationParams(), self.images.sample_indices(SAMPLE_IMAGE_COUNT))
            content = convert_to_int8(self.model.network, self.extract_features, inputs)
            if content is not None:
                (directory / ENCODER_FILE).write_bytes(content)
                log_status(f"{self.description} with an int8 copy of the encoder.")

        key = cache.compute_digest(self.cache_key, cache.hash_source_code(("inference",), ("onnxruntime",)))
        file = cache.get_or_build_entry("encoder", key, build_entry) / ENCODER_FILE
        return file if file.is_file() else None

    def _load_inputs(self, view: AugmentationParams, selection: IndexArray | slice) -> Tensor:
        images = self.device_context.move_tensor(self.images.read_images(selection))
        return self.model.normalize_images(apply_augmentation(images, view, self.model.metadata.image_size))

    @torch.no_grad()
    def _compute_features(self, view: AugmentationParams, batch_slice: slice) -> Tensor:
        inputs = self._load_inputs(view, batch_slice)
        with self.device_context.autocast():
            return self.combine_features(self.extract_features(inputs))

    @torch.no_grad()
    def _compute_logits(self, head: nn.Module, features: MemmapArray, batch_slice: slice) -> Tensor:
        indices = np.arange(*batch_slice.indices(len(self.images)))
        inputs = self.device_context.move_tensor(features.take(indices)).float()
        with nullcontext() if isinstance(head, nn.Linear) else self.device_context.autocast():
            return head(inputs).flatten(1)

    def _get_or_compute_array(
        self, key: str, compute_outputs: ShardFunction, dtype: DTypeLike
    ) -> MemmapArray:
        def build_entry(directory: Path) -> None:
            self.model.network.cpu()  # Each rank moves its unpickled copy to its device.
            run_on_all_ranks(partial(self._write_array, directory / ARRAY_FILE, compute_outputs, dtype))

        return MemmapArray(cache.get_or_build_entry("outputs", key, build_entry) / ARRAY_FILE)

    def _write_array(
        self, file: Path, compute_outputs: ShardFunction, dtype: DTypeLike, distributed: DistributedContext
    ) -> None:
        """Compute the outputs on all ranks, and write them to `file` in order on rank 0."""
        image_count = len(self.images)
        with (
            track_progress(self.description, image_count, hidden=not distributed.is_primary) as advance,
            self.device_context.enable_reproducible_kernels(),
            ExitStack() as stack,
        ):
            stream = None
            for local_outputs in self.device_context.prefetch(compute_outputs(distributed)):
                local_arrays = [outputs.float().cpu().numpy().astype(dtype) for outputs in local_outputs]
                arrays = list(chain.from_iterable(distributed.gather_objects(local_arrays)))
                for array in arrays:
                    if stream is None:  # The first batch determines the shape.
                        shape = (image_count, *array.shape[1:])
                        stream = stack.enter_context(create_array_file(file, shape, dtype))
                    stream.write(array.tobytes())
                    advance(len(array))
                self._check_finite(arrays, distributed)

    def _map_in_torch(
        self, compute_batch: BatchFunction, distributed: DistributedContext
    ) -> Iterator[list[Tensor]]:
        """Compute this rank's batches in sequence. Each uses every core, or the GPU."""
        self.device_context.move_module(self.model.network)
        self.model.network.eval()
        pixels_per_batch = CPU_PIXELS_PER_BATCH if self.device_context.is_cpu else GPU_PIXELS_PER_BATCH
        batch_size = max(MIN_BATCH_SIZE, pixels_per_batch // self.model.metadata.image_size**2)
        rounds = self._list_rounds(batch_size, distributed)
        return ([compute_batch(batch_slice) for batch_slice in batch_slices] for batch_slices in rounds)

    def _map_in_onnxruntime(
        self, file: Path, view: AugmentationParams, distributed: DistributedContext
    ) -> Iterator[list[Tensor]]:
        """Compute this rank's batches with the int8 encoder in `file`, one on each core."""
        encoder = Int8Encoder(file.read_bytes())

        def compute_round(batch_slices: list[slice]) -> list[Tensor]:
            batches = [self._load_inputs(view, batch_slice) for batch_slice in batch_slices]
            return [self.combine_features(encoder(inputs)) for inputs in batches]

        return map_in_threads(compute_round, self._list_rounds(INT8_BATCH_SIZE, distributed))

    def _list_rounds(self, batch_size: int, distributed: DistributedContext) -> list[list[slice]]:
        """Assign batches round-robin, and return this rank's for each round.

        A round has one batch for each rank, except that the last may have none for this rank.
        """
        rounds = batched(self.images.list_batch_slices(batch_size), distributed.world_size, strict=False)
        return [list(batch_slices[distributed.rank : distributed.rank + 1]) for batch_slices in rounds]

    def _check_finite(self, arrays: list[NDArray[Any]], distributed: DistributedContext) -> None:
        """Raise `InputError` on every rank if `arrays` has a NaN or an infinity on any rank."""
        non_finite_count = sum(np.count_nonzero(~np.isfinite(array)) for array in arrays)
        if distributed.reduce_sum(torch.tensor(int(non_finite_count))) > 0:
            raise InputError(
                f"{self.description}: the network's outputs are not finite. "
                "Its weights are corrupt, or its `mean` and `std` are incorrect."
            )


def _hash_encoder(model: Model, head_name: str | None) -> str:
    """Hash everything that determines the features: weights outside the head, preprocessing and code."""
    state = model.network.state_dict()
    encoder_state = {key: tensor for key, tensor in state.items() if not key.startswith(f"{head_name}.")}
    metadata = model.metadata
    return cache.compute_digest(
        hash_tensors(encoder_state),
        metadata.arch,
        metadata.factory_digest,
        metadata.image_size,
        metadata.mean,
        metadata.std,
        cache.hash_source_code(("models", "training"), ("torch", "timm", "torchvision")),
    )
