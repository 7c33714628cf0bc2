"""Thread-pool helpers for work that releases the GIL, such as image decoding and inference."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import batched

MAX_ITEMS_PER_TASK = 32
MIN_TASKS_PER_WORKER = 4


def get_cpu_count() -> int:
    """Return the number of logical CPUs available to this process."""
    return os.process_cpu_count() or 1


def map_in_threads[T, R](function: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
    """Yield `function(item)` for each of `items`, in order, using one thread per CPU.

    Only one task per worker is buffered, so memory use does not grow with `len(items)`.
    """

    def process_chunk(chunk: Sequence[T]) -> list[R]:
        return [function(item) for item in chunk]

    worker_count = get_cpu_count()
    chunk_size = len(items) // (MIN_TASKS_PER_WORKER * worker_count)
    chunk_size = max(1, min(MAX_ITEMS_PER_TASK, chunk_size))
    chunks = batched(items, chunk_size, strict=False)
    with ThreadPoolExecutor(worker_count) as executor:
        for results in executor.map(process_chunk, chunks, buffersize=worker_count):
            yield from results
