import threading

import pytest
import torch
from torch import nn

from plantcompress.errors import InputError
from plantcompress.training import device
from plantcompress.training.device import DeviceContext, create_device_context


@pytest.mark.parametrize("is_native", [True, False])
def test_auto_precision_selects_bfloat16_only_where_it_is_native(monkeypatch, is_native):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": is_native})
    assert create_device_context("cpu").use_bfloat16 is is_native
    assert create_device_context("cpu", "bfloat16").use_bfloat16
    assert not create_device_context("cpu", "float32").use_bfloat16


def test_unavailable_device_is_an_input_error():
    with pytest.raises(InputError, match="cuda:99"):
        create_device_context("cuda:99")


@pytest.fixture
def simulate_cuda(monkeypatch):
    """A function that lists two CUDA devices, on which kernels either run or fail."""

    def list_devices(kernel_error=None):
        def create_tensor(*_, **__):
            if kernel_error is not None:
                raise kernel_error
            return torch.zeros(1)

        monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
        monkeypatch.setattr(torch, "ones", create_tensor)

    device._run_cuda_kernel.cache_clear()
    yield list_devices
    device._run_cuda_kernel.cache_clear()


def test_auto_selects_the_cpu_if_the_listed_gpu_runs_no_kernel(simulate_cuda):
    simulate_cuda(RuntimeError("no kernel image is available for execution on the device"))
    assert create_device_context("auto", "float32").is_cpu
    with pytest.raises(InputError):
        create_device_context("cuda", "float32")


def test_device_index_is_refused_only_if_several_ranks_would_share_it(simulate_cuda, monkeypatch):
    simulate_cuda()
    assert create_device_context("cuda:0", "float32").device == torch.device("cuda:0")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert create_device_context("auto", "float32").device == torch.device("cuda")
    with pytest.raises(InputError, match="cuda:0"):
        create_device_context("cuda:0", "float32")


def test_cuda_kernels_are_deterministic_and_without_tf32_only_within_the_context():
    def get_settings():
        cudnn = torch.backends.cudnn
        return torch.are_deterministic_algorithms_enabled(), cudnn.deterministic, cudnn.allow_tf32

    previous_settings = get_settings()
    with DeviceContext(torch.device("cuda"), use_bfloat16=False).enable_reproducible_kernels():
        assert get_settings() == (True, True, False)
    assert get_settings() == previous_settings


def test_mps_batches_are_loaded_on_the_calling_thread():
    thread_ids = (threading.get_ident() for _ in range(3))
    context = DeviceContext(torch.device("mps"), use_bfloat16=False)
    assert set(context.prefetch(thread_ids)) == {threading.get_ident()}


def test_traced_graph_creates_its_tensors_on_the_new_device():
    class PositionEncoder(nn.Module):
        def forward(self, inputs):
            return inputs + torch.arange(3, device=inputs.device) + torch.tensor([1.0, 2.0, 3.0])

    graph = torch.export.export(PositionEncoder(), (torch.zeros(3),)).module(check_guards=False)

    DeviceContext(torch.device("meta"), use_bfloat16=False).move_module(graph)

    assert graph(torch.zeros(3, device="meta")).is_meta
