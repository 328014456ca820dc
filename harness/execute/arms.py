"""An arm is one side of a comparison: a build and the toggles that it runs with."""

import os
import re
from collections.abc import Set
from dataclasses import dataclass, field
from pathlib import Path

from harness.build.builds import Build
from harness.errors import UserError
from harness.redact import redacted
from harness.source.download import sha256
from harness.source.series import Series

PATCHED = "patched"
LEGACY = "legacy"
STEP = "up to "
SYSTEM_CONFIG = Path("/etc/llama.cpp/config.ini")

# Upstream's switches change results, and ours are set by the arm alone.
_CLEARED = re.compile(r"(GGML_(?!KERNELS_)|LLAMA_|CUDA_INJECTION|CUDA_LAUNCH_BLOCKING)")
_RECORDED = re.compile(r"(CUDA_|CUBLAS_|NVIDIA_TF32_|OMP_)")


@dataclass(frozen=True)
class Arm:
    name: str
    build: Build
    toggles: dict[str, str] = field(default_factory=dict)

    def env(self, **extra: str) -> dict[str, str]:
        """The environment of this arm's processes."""
        inherited = {name: value for name, value in os.environ.items() if not _CLEARED.match(name)}
        # On a busy machine, threads that spin at each barrier make a small model many times slower.
        defaults = {} if self.build.cuda else {"OMP_WAIT_POLICY": "passive"}
        # After a failed assertion ggml starts gdb, whose output would bury the message.
        defaults["GGML_NO_BACKTRACE"] = "1"
        # The tools would take flags from llama.cpp/config.ini in this folder.
        inherited["XDG_CONFIG_HOME"] = os.devnull
        return defaults | inherited | self.build.env() | self.toggles | extra

    def patches_off(self, series: Series) -> set[str]:
        """The patches that this arm's toggles turn off, dependents included."""
        toggled = [patch for patch in series.patches if patch.toggle and self.toggles.get(patch.toggle) == "1"]
        return {dependent.name for patch in toggled for dependent in series.with_dependents(patch.name)}


def patched(build: Build) -> Arm:
    return Arm(PATCHED, build)


def legacy(build: Build, series: Series, *only: str | None) -> Arm:
    """The pin's paths in the patched binary: for every patch, or for `only` those and their dependents."""
    toggles = [toggle_of(series, patch) for patch in only if patch]
    return Arm(LEGACY, build, dict.fromkeys(toggles or _toggles(series).values(), "1"))


def toggle_of(series: Series, patch: str) -> str:
    """The variable that turns off a patch that a user named."""
    if toggle := series.get(patch).toggle:
        return toggle
    raise UserError(f"the patch {patch!r} has no toggle to flip. Choose one of: {', '.join(_toggles(series))}.")


def steps(build: Build, series: Series, suites: Set[str]) -> list[Arm]:
    """The arms between legacy and patched: each turns on one more patch, up to the last that names one of `suites`."""
    names, toggles = list(_toggles(series)), list(_toggles(series).values())
    last = max((i for i, name in enumerate(names) if suites & set(series.get(name).suites)), default=len(names) - 1)
    return [Arm(STEP + name, build, dict.fromkeys(toggles[i + 1 :], "1")) for i, name in enumerate(names[:last])]


def device(build: Build) -> str:
    """ggml's name for the device under test."""
    return "CUDA0" if build.cuda else "CPU"


def offload_device(build: Build) -> str:
    """The same for `-dev` of llama.cpp's tools, which has no name for the CPU."""
    return "CUDA0" if build.cuda else "none"


def inherited_variables() -> dict[str, str]:
    """The user's variables that reach every arm and can change a timing."""
    names = (name for name in os.environ if _RECORDED.match(name) and not _CLEARED.match(name))
    # No variable turns the machine's own file off. It may hold a key, so its hash stands for it.
    config = {str(SYSTEM_CONFIG): sha256(SYSTEM_CONFIG)} if os.access(SYSTEM_CONFIG, os.R_OK) else {}
    return {name: redacted(os.environ[name]) for name in names} | config


def _toggles(series: Series) -> dict[str, str]:
    return {patch.name: patch.toggle for patch in series.patches if patch.toggle}
