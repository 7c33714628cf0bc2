"""Rows of cached arrays as tensors on the training device."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from plantcompress.data.storage import IndexArray, MemmapArray
from plantcompress.training.device import DeviceContext

MAX_FREE_MEMORY_FRACTION = 0.5

type Storage = MemmapArray | list[MemmapArray]


@dataclass(frozen=True)
class DeviceArray:
    """An array that is copied to a CUDA device on first use if it fits, and is otherwise read from disk.

    If `storage` is a list, the array is the concatenation of its items.
    """

    storage: Storage
    device_context: DeviceContext

    def move_indices(self, indices: IndexArray | Tensor) -> Tensor:
        """Return `indices` in the memory that holds the array, so that `take` need not transfer them."""
        if self._resident_tensor is None:
            return torch.as_tensor(indices)
        return self.device_context.move_tensor(indices)

    def take(self, indices: IndexArray | Tensor) -> Tensor:
        """Return the rows at `indices`, on the device."""
        indices = self.move_indices(indices)
        if self._resident_tensor is None:
            return self._read_rows(indices.numpy())
        return self._resident_tensor[indices]

    @property
    def _parts(self) -> list[MemmapArray]:
        return self.storage if isinstance(self.storage, list) else [self.storage]

    @cached_property
    def _part_boundaries(self) -> IndexArray:
        return np.cumsum([0, *(len(part.array) for part in self._parts)])

    def _read_rows(self, indices: IndexArray) -> Tensor:
        if len(self._parts) == 1:
            return self.device_context.move_tensor(self._parts[0].take(indices))
        first_array = self._parts[0].array
        rows = np.empty((len(indices), *first_array.shape[1:]), first_array.dtype)
        part_indices = np.searchsorted(self._part_boundaries, indices, side="right") - 1
        for part_index in np.unique(part_indices):
            is_in_part = part_indices == part_index
            local_indices = indices[is_in_part] - self._part_boundaries[part_index]
            rows[is_in_part] = self._parts[part_index].take(local_indices)
        return self.device_context.move_tensor(rows)

    @cached_property
    def _resident_tensor(self) -> Tensor | None:
        arrays = [part.array for part in self._parts]
        max_bytes = MAX_FREE_MEMORY_FRACTION * self.device_context.get_free_memory_bytes()
        if not arrays or sum(array.nbytes for array in arrays) > max_bytes:
            return None
        return torch.from_numpy(np.concatenate(arrays)).to(self.device_context.device)

    def __reduce__(self) -> tuple[type[DeviceArray], tuple[Storage, DeviceContext]]:
        """Another rank makes its own copy, on its own device."""
        return DeviceArray, (self.storage, self.device_context)
