import itertools

import pytest
from pyJoules.device import rapl_device

from plantcompress.evaluation import benchmark


class StubSession:
    """A session that calls `on_inference` instead of running a model."""

    image_size = 4

    def __init__(self, on_inference=lambda: None):
        self.on_inference = on_inference

    def compute_logits(self, images):
        self.on_inference()
        return images


@pytest.fixture(autouse=True)
def rapl_directory(tmp_path, monkeypatch):
    """An empty replacement for the RAPL sysfs directory, with shortened measurement times."""
    monkeypatch.setattr(rapl_device, "RAPL_API_DIR", str(tmp_path))
    monkeypatch.setattr(benchmark, "ENERGY_MEASUREMENT_SECONDS", 0.02)
    monkeypatch.setattr(benchmark, "MAX_TIME_SLICE_SECONDS", benchmark.MIN_TIME_SLICE_SECONDS)
    return tmp_path


@pytest.fixture
def energy_counter_file(rapl_directory):
    package_directory = rapl_directory / "intel-rapl:0"
    package_directory.mkdir()
    (package_directory / "name").write_text("package-0\n")
    file = package_directory / "energy_uj"
    file.write_text("0\n")
    return file


def test_sessions_are_timed_in_round_robin_order():
    calls = []
    sessions = [StubSession(lambda: calls.append("first")), StubSession(lambda: calls.append("second"))]
    latencies = benchmark.benchmark_interleaved(sessions, rounds=3)
    assert [name for name, _ in itertools.groupby(calls)] == ["first", "second"] * 3
    assert [len(latency.rounds_ms) for latency in latencies] == [3, 3]


def test_energy_is_none_without_rapl_counters():
    (speed,) = benchmark.measure_speed([StubSession()])
    assert speed.energy_mj is None


@pytest.mark.usefixtures("energy_counter_file")
def test_energy_is_none_when_the_counter_does_not_increase():
    (speed,) = benchmark.measure_speed([StubSession()])
    assert speed.energy_mj is None


def test_energy_is_the_counter_increase_per_image(energy_counter_file):
    counter_microjoules = itertools.count(start=2000, step=2000)

    def increment_counter():
        energy_counter_file.write_text(f"{next(counter_microjoules)}\n")

    (speed,) = benchmark.measure_speed([StubSession(increment_counter)])
    assert speed.energy_mj == pytest.approx(2)
