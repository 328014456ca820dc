"""What a build's tools say of the series. It goes in a file, since a flag would recompile all of them."""

import json

from harness import __version__, paths
from harness.build.cmake import BuildFolder
from harness.source.series import Series

PROJECT = "ggml-kernels"

_FILE = "series.inc"


def name() -> str:
    """The project and its version."""
    return f"{PROJECT} {__version__}"


def summary(series: Series) -> str:
    """The same, with the patches' digest and the pin."""
    return f"{name()} ({revision(series)}), for llama.cpp {series.pin.commit[:7]}"


def revision(series: Series) -> str:
    """Tells the states of the patches apart, where the version does not."""
    return series.digest()[:8]


def write(folder: BuildFolder, series: Series, *, exact: bool = False) -> None:
    """Write the series' name, and each patch that can be off with the toggles that turn it off.

    Only a build for users is `exact` and names the revision, so that an edit to a kernel relinks no tool.
    """
    lines = [f"SERIES_NAME({json.dumps(f'{name()} ({revision(series)})' if exact else name())})"]
    for patch in series.patches:
        if patch.toggle or patch.kernels:
            toggles = [each.toggle for each in series.with_dependencies(patch.name) if each.toggle]
            lines += [f"SERIES_TOGGLE({json.dumps(patch.name)}, {json.dumps(toggle)})" for toggle in toggles]
    paths.write_if_changed(folder.path / _FILE, "".join(f"{line}\n" for line in lines).encode())
