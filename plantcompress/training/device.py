"""The device that a network runs on, and its numeric precision."""

import ctypes
import os
import platform
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, fx, nn

from plantcompress.console import log_warning
from plantcompress.errors import InputError, get_first_line
from plantcompress.models.model import move_to_device
from plantcompress.training.depthwise import FastDepthwiseMode

# The parameter numbers of `mallopt`, from glibc's malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
TRIM_THRESHOLD_BYTES = 1024 * 2**20
MMAP_THRESHOLD_BYTES = 256 * 2**20


@dataclass(frozen=True)
class DeviceContext:
    """A device, and whether forward passes on it are autocast to bfloat16."""

    device: torch.device
    use_bfloat16: bool

    @property
    def is_cpu(self) -> bool:
        return self.device.type == "cpu"

    def get_free_memory_bytes(self) -> int:
        """Return the free memory of a CUDA device. Other devices share the host's, so they have 0."""
        return torch.cuda.mem_get_info(self.device)[0] if self.device.type == "cuda" else 0

    def autocast(self) -> AbstractContextManager[object]:
        """Return the context for a forward pass without gradients."""
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.use_bfloat16)

    @contextmanager
    def enable_reproducible_kernels(self) -> Iterator[None]:
        """On CUDA, select deterministic kernels and disable TF32, which cuDNN uses for float32 by default.

        An operation that has no deterministic kernel still runs. The settings are process-wide, and are
        restored on exit.
        """
        if self.device.type != "cuda":
            yield
            return
        previous_debug_mode = torch.get_deterministic_debug_mode()
        previous_precision = torch.get_float32_matmul_precision()
        torch.set_deterministic_debug_mode("warn")
        torch.set_float32_matmul_precision("highest")
        try:
            with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
                yield
        finally:
            torch.set_deterministic_debug_mode(previous_debug_mode)
            torch.set_float32_matmul_precision(previous_precision)

    @contextmanager
    def enable_training_kernels(self) -> Iterator[None]:
        """Enable autocast and, on a CPU, the fast depthwise backward pass."""
        depthwise_mode = FastDepthwiseMode() if self.is_cpu else nullcontext()
        with self.autocast(), depthwise_mode:
            yield

    def move_module(self, module: nn.Module) -> None:
        """Move `module` to the device in place, in channels-last memory format."""
        module.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        for submodule in module.modules():
            if isinstance(submodule, fx.GraphModule):
                _move_graph_constants(submodule, self.device)

    def move_tensor(self, values: NDArray[Any] | Tensor) -> Tensor:
        """Return `values` as a tensor on the device."""
        return move_to_device(torch.as_tensor(values), self.device)

    def prefetch[T](self, items: Iterator[T]) -> Generator[T]:
        """Yield `items`, none of which may be None, while a thread computes the next one.

        Only CUDA gets the thread. On a CPU it would compete for the same cores, and MPS is not thread-safe.
        """
        if self.device.type != "cuda":
            yield from items
            return
        # The current CUDA device is thread-local.
        cuda_index = torch.cuda.current_device() if self.device.index is None else self.device.index
        with ThreadPoolExecutor(1, initializer=torch.cuda.set_device, initargs=(cuda_index,)) as executor:
            future = executor.submit(next, items, None)
            while (item := future.result()) is not None:
                future = executor.submit(next, items, None)
                yield item


def create_device_context(name: str = "auto", precision: str = "auto") -> DeviceContext:
    """Resolve the recipe keys `device` (here `name`) and `precision` on this machine."""
    device = _resolve_device(name)
    if precision == "auto":
        return DeviceContext(device, use_bfloat16=has_native_bfloat16(device))
    return DeviceContext(device, use_bfloat16=precision == "bfloat16")


def has_native_bfloat16(device: torch.device) -> bool:
    """Return whether `device` computes in bfloat16 without emulation."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if device.type == "mps":
        return torch.backends.mps.is_macos_or_newer(14, 0)
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def configure_allocator() -> None:
    """Make glibc retain large freed blocks, so that activations do not page-fault again in every step."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, MMAP_THRESHOLD_BYTES)
        libc.mallopt(M_TRIM_THRESHOLD, TRIM_THRESHOLD_BYTES)


def is_cuda_usable() -> bool:
    """Return whether a CUDA device runs kernels. One with an old driver or architecture is only listed."""
    return torch.cuda.device_count() > 0 and _run_cuda_kernel()


@cache
def _run_cuda_kernel() -> bool:
    """Run one kernel on this process's CUDA device. Return whether it ran, and else log the cause."""
    try:
        torch.ones(1, device=f"cuda:{os.environ.get('LOCAL_RANK', 0)}").add_(1).item()
    except (RuntimeError, AssertionError) as error:
        log_warning(f"The CUDA device is not usable: {get_first_line(error)}")
        return False
    return True


def _resolve_device(name: str) -> torch.device:
    """Return the device called `name`. For "auto", return the first usable of CUDA, MPS and the CPU."""
    if name == "cpu":
        return torch.device(name)
    device_counts = {
        "cuda": torch.cuda.device_count() if is_cuda_usable() else 0,
        "mps": 1 if torch.backends.mps.is_available() else 0,
        "cpu": 1,
    }
    if name == "auto":
        return torch.device(next(device_type for device_type, count in device_counts.items() if count > 0))
    device = torch.device(name)
    if (device.index or 0) >= device_counts[device.type]:
        raise InputError(f'`device` "{name}" is not available on this machine. Set `device` to auto or cpu.')
    if device.index is not None and int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > 1:
        raise InputError(
            f'`device` "{name}" would put every rank on one GPU. Set `device` to cuda, and select the GPUs '
            "with CUDA_VISIBLE_DEVICES."
        )
    return device


def _move_graph_constants(graph: fx.GraphModule, device: torch.device) -> None:
    """Move what tracing fixed in `graph` and `Module.to` leaves: device arguments and constant tensors.

    `torch.export.passes.move_to_device_pass` does this only for an `ExportedProgram`.
    """

    def replace_device(value: Any) -> Any:
        return device if isinstance(value, torch.device) else value

    for node in graph.graph.nodes:
        node.args = fx.node.map_aggregate(node.args, replace_device)
        node.kwargs = fx.node.map_aggregate(node.kwargs, replace_device)
    for module in graph.modules():
        constants = {name: value for name, value in vars(module).items() if isinstance(value, Tensor)}
        for name, constant in constants.items():
            setattr(module, name, constant.to(device))
    graph.recompile()
