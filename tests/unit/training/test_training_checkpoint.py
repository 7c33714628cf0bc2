from dataclasses import replace

import pytest
import torch
from torch import nn

from plantcompress.formats.report import EpochMetrics
from plantcompress.training.checkpoint import TrainingState, load_checkpoint, save_checkpoint
from plantcompress.training.optim import OPTIMIZER_ARGUMENTS, create_optimizer


def create_state(config, seed):
    torch.manual_seed(seed)
    module = nn.Sequential(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8)).to(memory_format=torch.channels_last)
    return TrainingState(module=module, optimizer=create_optimizer(module, config))


def run_optimizer_step(state):
    inputs = torch.randn(2, 8, 5, 5, generator=torch.Generator().manual_seed(0))
    state.module(inputs).relu().mean().backward()
    state.optimizer.step()
    state.optimizer.zero_grad()


def create_saved_state(config, file):
    state = create_state(config, seed=0)
    run_optimizer_step(state)
    state.history.append(EpochMetrics(loss=1.5, val_accuracy=0.25))
    state.best_weights = {"weight": torch.arange(3.0)}
    save_checkpoint(state, file)
    return state


@pytest.mark.parametrize("optimizer", OPTIMIZER_ARGUMENTS)
def test_restored_state_takes_an_identical_next_step(training_config, tmp_path, optimizer):
    config = replace(training_config, optimizer=optimizer, lr=0.01)
    saved = create_saved_state(config, tmp_path / "0.checkpoint")
    restored = create_state(config, seed=1)

    load_checkpoint(restored, tmp_path / "0.checkpoint")
    run_optimizer_step(saved)
    run_optimizer_step(restored)

    assert restored.history == saved.history
    torch.testing.assert_close(restored.best_weights, saved.best_weights, atol=0, rtol=0)
    torch.testing.assert_close(restored.module.state_dict(), saved.module.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    "corrupt",
    [
        pytest.param(lambda content: b"", id="empty"),
        pytest.param(lambda content: content[:-100], id="truncated"),
        pytest.param(lambda content: content[:-8] + b"\xff" * 8, id="tensor"),
        pytest.param(lambda content: content.replace(b"0.25", b"0.75"), id="history"),
        pytest.param(lambda content: content.replace(b"F32", b"I32", 1), id="dtype"),
    ],
)
def test_corrupt_checkpoint_is_ignored(training_config, tmp_path, corrupt):
    file = tmp_path / "0.checkpoint"
    create_saved_state(training_config, file)
    file.write_bytes(corrupt(file.read_bytes()))
    state = create_state(training_config, seed=1)

    load_checkpoint(state, file)

    assert state.history == []
    torch.testing.assert_close(
        state.module.state_dict(), create_state(training_config, 1).module.state_dict()
    )
