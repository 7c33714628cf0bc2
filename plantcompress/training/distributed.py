"""Data parallelism under torchrun.

Rank 0 runs the recipe and writes every file. The other ranks are workers: they wait for the functions that
rank 0 broadcasts with `run_on_all_ranks`.
"""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import cloudpickle
import torch
from torch import Tensor, distributed

from plantcompress.errors import InputError
from plantcompress.training.device import is_cuda_usable

# Workers block while rank 0 decodes, exports and evaluates. If rank 0 exits, torchrun terminates them.
PROCESS_GROUP_TIMEOUT = timedelta(days=7)


@dataclass(frozen=True)
class DistributedContext:
    """The rank of this process, and collective operations. The default is a single process."""

    rank: int = 0
    world_size: int = 1

    @property
    def is_primary(self) -> bool:
        return self.rank == 0

    def reduce_sum(self, tensor: Tensor) -> Tensor:
        """Return the sum of `tensor` over all ranks, on every rank. `tensor` is not modified."""
        if self.world_size == 1:
            return tensor
        total = tensor.clone()
        distributed.all_reduce(total)
        return total

    def gather_objects[T](self, value: T) -> list[T]:
        """Return the `value` of every rank on rank 0, in rank order, and an empty list on other ranks."""
        if self.world_size == 1:
            return [value]
        if not self.is_primary:
            distributed.gather_object(value)
            return []
        values: list[Any] = [None] * self.world_size
        distributed.gather_object(value, values)
        return values

    def broadcast_tensors(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite `tensors` in place with their values on rank 0."""
        if self.world_size == 1:
            return
        for tensor in tensors:
            distributed.broadcast(tensor, src=0)


def get_distributed_context() -> DistributedContext:
    """Return the context of the current process group, or that of a single process if there is none."""
    if not _has_process_group():
        return DistributedContext()
    return DistributedContext(rank=distributed.get_rank(), world_size=distributed.get_world_size())


def run_on_all_ranks[T](function: Callable[[DistributedContext], T]) -> T:
    """Call `function` on rank 0 and a pickled copy of it on each worker. Return the result of rank 0."""
    if _has_process_group():
        distributed.broadcast_object_list([cloudpickle.dumps(function)])
    return function(get_distributed_context())


@contextmanager
def join_process_group() -> Iterator[None]:
    """Join torchrun's process group. Only rank 0 enters the block; workers exit when rank 0 leaves it."""
    backend = "gloo"
    if is_cuda_usable():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        backend = "cpu:gloo,cuda:nccl"
    distributed.init_process_group(backend, timeout=PROCESS_GROUP_TIMEOUT)
    if distributed.get_rank() != 0:
        _run_worker_loop()
        distributed.destroy_process_group()
        sys.exit(0)
    try:
        yield
    except InputError:  # After any other exception, the workers may be blocked in another collective.
        _stop_workers()
        raise
    else:
        _stop_workers()
    finally:
        distributed.destroy_process_group()


def _run_worker_loop() -> None:
    """Call each function that rank 0 broadcasts, until it broadcasts None."""
    while True:
        message: list[Any] = [None]
        distributed.broadcast_object_list(message)
        if message[0] is None:
            return
        with suppress(InputError):  # Rank 0 raises the same error and reports it.
            function = cloudpickle.loads(message[0])
            function(get_distributed_context())


def _stop_workers() -> None:
    distributed.broadcast_object_list([None])


def _has_process_group() -> bool:
    return distributed.is_available() and distributed.is_initialized()
