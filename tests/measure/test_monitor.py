import threading
from contextlib import nullcontext
from types import SimpleNamespace

import pynvml

from harness.measure import monitor


def test_peak_memory_is_counted_above_the_idle_level(monkeypatch):
    levels, read_all = [500, 900, 2500, 700], threading.Event()

    def memory(device):
        if len(levels) == 1:
            read_all.set()
        return SimpleNamespace(used=levels.pop(0) if levels else 500)

    monkeypatch.setattr(monitor, "nvml_device", nullcontext)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", memory)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetClockInfo", lambda device, clock: 1980)
    with monitor.watch() as peaks:
        assert read_all.wait(60)
    assert peaks == monitor.Peaks(2000, 1980)


def test_without_nvml_nothing_is_recorded(monkeypatch):
    def absent():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    monkeypatch.setattr(monitor, "nvml_device", absent)
    with monitor.watch() as peaks:
        assert monitor.snapshot() == monitor.Snapshot()
    assert peaks == monitor.Peaks()
