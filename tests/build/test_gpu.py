"""Other people's GPUs, behind a stand-in for NVML."""

import os
import threading
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pynvml
import pytest

from harness.build import builds, doctor, gpu
from harness.check.pool import Pool
from harness.errors import UserError

GIB = 1 << 30


@dataclass
class Card:
    name: str
    capability: tuple[int, int] | None
    uuid: str
    memory: int | None = 24 * GIB
    mode: int = pynvml.NVML_COMPUTEMODE_DEFAULT
    parent: "Card | None" = None


def given(value, error=pynvml.NVML_ERROR_NOT_SUPPORTED):
    if value is None:
        raise pynvml.NVMLError(error)
    return value


@pytest.fixture
def cards(monkeypatch):
    """The machine's cards, in NVML's order. A MIG instance has a `parent`, and no index."""
    cards = []
    calls = {
        "Init": lambda: None,
        "Shutdown": lambda: None,
        "SystemGetDriverVersion": lambda: "580.65.06",
        "DeviceGetCount": lambda: sum(not card.parent for card in cards),
        "DeviceGetHandleByIndex": cards.__getitem__,
        "DeviceGetHandleByUUID": lambda uuid: next(card for card in cards if card.uuid == uuid),
        "DeviceGetUUID": lambda card: card.uuid,
        "DeviceGetName": lambda card: card.name,
        "DeviceGetCudaComputeCapability": lambda card: given(card.capability),
        "DeviceGetComputeMode": lambda card: card.mode,
        "DeviceGetMemoryInfo": lambda card: SimpleNamespace(total=given(card.memory), free=card.memory),
        "DeviceGetDeviceHandleFromMigDeviceHandle": lambda card: given(card.parent),
    }
    for name, call in calls.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", call)
    monkeypatch.delenv(gpu.VISIBLE, raising=False)
    return cards


def test_a_gpu_that_does_not_tell_its_memory_is_found(cards, monkeypatch):
    cards.append(Card("GB10", (12, 1), "GPU-a", memory=None))
    assert builds.choose_archs(cpu=False, archs=[]) == "121"
    assert gpu.processes_at_once() == len(os.sched_getaffinity(0))

    cards[:] = [whole := Card("H100", (9, 0), "GPU-a", memory=None), Card("H100 MIG", None, "MIG-b", parent=whole)]
    monkeypatch.setenv(gpu.VISIBLE, "MIG-b")
    assert gpu.detect() == gpu.Gpu("H100 MIG", "90", "580.65.06", 24 * GIB)


def test_a_driver_that_fails_is_not_taken_for_no_gpu(cards, monkeypatch):
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: given(None, pynvml.NVML_ERROR_DRIVER_NOT_LOADED))
    assert gpu.detect() is None
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: given(None, pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH))
    with pytest.raises(UserError, match="version mismatch"):
        builds.choose_archs(cpu=False, archs=[])
    assert builds.choose_archs(cpu=True, archs=[]) is None
    assert [each.subject for each in doctor.examine() if each.status == "missing"] == ["GPU"]


@pytest.mark.parametrize(
    ("visible", "arch", "uuid", "every"),
    [
        (None, "89", "GPU-fast", "75-89"),
        ("0", "75", "GPU-slow", "75"),
        ("1,0", "89", "GPU-fast", "75-89"),
        ("GPU-sl", "75", "GPU-slow", "75"),
        ("1,7,0", "89", "GPU-fast", "89"),
        ("", None, None, None),
        ("-1", None, None, None),
    ],
)
def test_of_two_cards_the_one_that_is_built_for_is_held_by_its_uuid(cards, monkeypatch, visible, arch, uuid, every):
    cards += [Card("GTX 1650", (7, 5), "GPU-slow", 4 * GIB), Card("RTX 4090", (8, 9), "GPU-fast")]
    if visible is not None:
        monkeypatch.setenv(gpu.VISIBLE, visible)
    assert builds.choose_arch(cpu=False, arch=None) == arch
    assert builds.choose_archs(cpu=False, archs=[]) == every
    build = builds.Build.of(SimpleNamespace(path=Path("build")), builds.Toolkit(Path("none")), {})
    assert build.env().get(gpu.VISIBLE) == uuid


@pytest.mark.parametrize(
    ("memory", "mode", "processes"),
    [(80, 0, 16), (12, 0, 3), (1, 0, 1), (80, pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS, 1)],
)
def test_checks_run_no_more_processes_than_the_gpu_takes(cards, monkeypatch, memory, mode, processes):
    cards.append(Card("A card", (9, 0), "GPU-a", memory * GIB, mode))
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(16))
    go_on = threading.Event()
    with Pool() as pool:
        threads = [pool.start(lambda: go_on.wait() and threading.get_ident()) for _ in range(32)]
        go_on.set()
        assert 1 <= len({thread.result() for thread in threads}) <= processes == gpu.processes_at_once()
