"""Compute the memory of buffers that are live during known ranges of a network's operations."""

import math
from dataclasses import dataclass, replace


@dataclass
class Buffer:
    """Memory that is live from the operation at `first_step` to the one at `last_step`, inclusive."""

    size_bytes: int
    first_step: int
    last_step: int


def compute_peak_bytes(buffers: list[Buffer]) -> int:
    """Return the maximum total size of simultaneously live `buffers`."""
    return max(
        sum(buffer.size_bytes for buffer in buffers if buffer.first_step <= step <= buffer.last_step)
        for step in {buffer.first_step for buffer in buffers}
    )


def assign_offsets(buffers: list[Buffer]) -> list[int]:
    """Give each of `buffers` in turn the lowest offset that no simultaneously live buffer occupies."""
    allocations: list[tuple[int, Buffer]] = []
    for buffer in buffers:
        offset = 0
        for other_offset, other in sorted(allocations, key=lambda allocation: allocation[0]):
            is_simultaneous = other.first_step <= buffer.last_step and buffer.first_step <= other.last_step
            if is_simultaneous and other_offset < offset + buffer.size_bytes:
                offset = max(offset, other_offset + other.size_bytes)
        allocations.append((offset, buffer))
    return [offset for offset, _ in allocations]


def plan_arena_bytes(buffers: list[Buffer], alignment: int) -> int:
    """Return the size of the arena that tflite-micro's greedy planner needs for `buffers`."""
    # It allocates the largest buffer first and, of equal buffers, the last one.
    aligned_buffers = [
        replace(buffer, size_bytes=alignment * math.ceil(buffer.size_bytes / alignment))
        for buffer in sorted(buffers, key=lambda buffer: buffer.size_bytes)[::-1]
    ]
    offsets = assign_offsets(aligned_buffers)
    return max(offset + buffer.size_bytes for offset, buffer in zip(offsets, aligned_buffers, strict=True))
