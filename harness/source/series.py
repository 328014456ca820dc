"""patches/series.toml: the pin, and the patches in the order in which they apply."""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Collection
from dataclasses import MISSING, dataclass, fields, replace
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar, get_args, get_origin

from harness import paths
from harness.errors import UserError
from harness.records import parse_toml

T = TypeVar("T", "Pin", "Patch", "Selection")

DRAFTS = "GGML_KERNELS_DRAFTS"
"""The variable that adds files of patches/drafts/ to the series: their names with commas between, or `all`."""


@dataclass(frozen=True)
class Pin:
    """The upstream commit, and its source: a Python source package with a checkout in `subdir`, or a git `url`."""

    commit: str
    package: str = ""
    sha256: str = ""
    subdir: str = ""
    url: str = ""

    def __post_init__(self) -> None:
        if {bool(self.package), bool(self.sha256), bool(self.subdir)} != {not self.url}:
            raise ValueError("[upstream] must have either 'url', or all of 'package', 'sha256' and 'subdir'")


@dataclass(frozen=True)
class Selection:
    """Upstream's `test-backend-ops` cases of one op whose parameters match a regular expression.

    Among `faults`, `cpu_too` says that the CPU backend fails them as well.
    """

    op: str
    params: str = ""
    cpu_too: bool = False


@dataclass(frozen=True)
class Patch:
    """One entry of the series. docs/adding-a-patch.md explains each key."""

    name: str
    files: tuple[str, ...] = ()
    depends: tuple[str, ...] = ()
    toggle: str | None = None
    ops: tuple[str, ...] = ()
    suites: tuple[str, ...] = ()
    kernels: tuple[str, ...] = ()
    tests: tuple[Selection, ...] = ()
    faults: tuple[Selection, ...] = ()
    references: tuple[str, ...] = ()
    shared_kernels: tuple[str, ...] = ()
    bf16_columns: int = 0

    @property
    def test_files(self) -> list[str]:
        """Those that hold `test-backend-ops` cases, or their helpers."""
        return [file for file in self.files if file.startswith("tests/")]


@dataclass(frozen=True)
class Series:
    """The pin and the patches. `root` holds patches/ and ggml_kernels/."""

    root: Path
    pin: Pin
    folders: dict[str, str]
    patches: tuple[Patch, ...]
    drafts: tuple[Path, ...] = ()
    """The files of patches/drafts/ from which the last patches come."""

    def get(self, name: str) -> Patch:
        """The patch that a user named."""
        for patch in self.patches:
            if patch.name == name:
                return patch
        raise UserError(f"unknown patch {name!r}. The series has: {', '.join(p.name for p in self.patches)}.")

    def with_dependencies(self, name: str) -> tuple[Patch, ...]:
        """The patch and all that it needs, in series order."""
        names = {self.get(name).name}
        for patch in reversed(self.patches):
            if patch.name in names:
                names.update(patch.depends)
        return tuple(patch for patch in self.patches if patch.name in names)

    def with_dependents(self, name: str) -> tuple[Patch, ...]:
        """The patch and all that need it, in series order."""
        needed = self.get(name)
        return tuple(patch for patch in self.patches if needed in self.with_dependencies(patch.name))

    def touched_by(self, changed: Collection[str]) -> tuple[Patch, ...]:
        """The patches that own one of these paths of the repository, or need one that does."""

        def owns_one(patch: Patch) -> bool:
            own = (self.root / "patches" / "series.toml", self.patch_path(patch), *map(self.source_path, patch.files))
            return any(path.relative_to(self.root).as_posix() in changed for path in own)

        return tuple(patch for patch in self.patches if any(map(owns_one, self.with_dependencies(patch.name))))

    def patch_path(self, patch: Patch) -> Path:
        """The file with a patch's message and hooks."""
        return self.root / "patches" / f"{patch.name}.patch"

    def source_path(self, file: str) -> Path:
        """Where one of a patch's `files` is kept."""
        return self.root / "ggml_kernels" / file

    def tree_path(self, file: str) -> str:
        """Where one of a patch's `files` lands in the upstream tree."""
        folder, _, rest = file.partition("/")
        return f"{self.folders[folder]}/{rest}"

    def digest(self) -> str:
        """A hash of the series and of every file that it names."""
        files = [self.root / "patches" / "series.toml", *self.drafts]
        for patch in self.patches:
            files += [self.patch_path(patch), *map(self.source_path, patch.files)]
        hashes = (hashlib.sha256(read_text(file).encode()).digest() for file in files)
        return hashlib.sha256(b"".join(hashes)).hexdigest()


def read_text(path: Path) -> str:
    """A file of the series, with plain line ends and no byte order mark."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except FileNotFoundError:
        raise UserError(f"{path} is missing. Restore it, or take it out of series.toml.") from None
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def chosen_drafts() -> str:
    """What the user asked for in DRAFTS, if anything."""
    return os.environ.get(DRAFTS, "").strip()


def load(root: Path | None = None, *, drafts: str | None = None) -> Series:
    """Read and validate the project's series, or the one under `root`. `drafts` takes the place of DRAFTS."""
    root = root or paths.data("patches").parent
    path = root / "patches" / "series.toml"
    try:
        document = _document(path, required={"upstream", "patch"})
        series = _extended(Series(root, _record(Pin, document["upstream"], "[upstream]"), {}, ()), document)
        for path in _draft_files(root, chosen_drafts() if drafts is None else drafts):
            series = _extended(replace(series, drafts=(*series.drafts, path)), _document(path, required=set()))
    except ValueError as error:
        raise UserError(f"{path}: {error}. docs/adding-a-patch.md describes the format.") from None
    return series


def _draft_files(root: Path, chosen: str) -> list[Path]:
    known = {path.stem: path for path in sorted(root.glob("patches/drafts/*.toml"))}
    names = known.keys() if chosen == "all" else {name.strip() for name in chosen.split(",")} - {""}
    if unknown := names - known.keys():
        raise UserError(
            f"{DRAFTS} names the unknown draft {min(unknown)!r}. Choose from: {', '.join([*known, 'all'])}."
        )
    return [path for name, path in known.items() if name in names]


def _document(path: Path, *, required: set[str]) -> dict[str, Any]:
    read_text(path)  # It explains a file that is missing, or is no text.
    document = parse_toml(path)
    _require_keys(document, "the file", required=required, optional={"folders", "patch"})
    return document


def _extended(series: Series, document: dict[str, Any]) -> Series:
    folders = document.get("folders", {})
    if not isinstance(folders, dict) or not all(isinstance(target, str) for target in folders.values()):
        raise ValueError("[folders] must map names to paths")
    patches = _value(tuple[Patch, ...], document.get("patch", []), "[[patch]]")
    series = replace(series, folders=series.folders | folders, patches=series.patches + patches)
    _validate(series)
    series = replace(series, patches=tuple(_expanded(series, patch) for patch in series.patches))
    _require_unique(series)
    return series


def _expanded(series: Series, patch: Patch) -> Patch:
    """The patch with each pattern among its `files` replaced by the files that it matches."""
    root = series.source_path("")
    files = [file for file in patch.files if "*" not in file]
    for pattern in (file for file in patch.files if "*" in file):
        matches = sorted(path.relative_to(root).as_posix() for path in root.glob(pattern) if path.is_file())
        if not matches:
            raise ValueError(f"the pattern {pattern!r} of patch {patch.name!r} matches no file")
        files += [file for file in matches if file not in files]
    return replace(patch, files=tuple(files))


def _require_keys(table: dict[str, Any], where: str, *, required: set[str], optional: set[str]) -> None:
    if unknown := table.keys() - required - optional:
        raise ValueError(f"{where} has the unknown key {min(unknown)!r}")
    if missing := required - table.keys():
        raise ValueError(f"{where} lacks the key {min(missing)!r}")


def _record(kind: type[T], table: object, where: str) -> T:
    if not isinstance(table, dict):
        raise ValueError(f"{where} must be a table")
    types = {field.name: field.type for field in fields(kind)}
    required = {field.name for field in fields(kind) if field.default is MISSING}
    _require_keys(table, where, required=required, optional=set(types))
    return kind(**{key: _value(types[key], value, f"{key!r} of {where}") for key, value in table.items()})


def _value(kind: Any, value: object, where: str) -> Any:
    if get_origin(kind) is tuple:
        if not isinstance(value, list):
            raise ValueError(f"{where} must be a list")
        return tuple(_value(get_args(kind)[0], item, f"entry {n} of {where}") for n, item in enumerate(value, 1))
    if kind in (Patch, Selection):
        return _record(kind, value, where)
    wanted, name = {bool: (bool, "true or false"), int: (int, "a whole number")}.get(kind, (str, "a string"))
    if type(value) is not wanted:
        raise ValueError(f"{where} must be {name}")
    return value


def _stays_inside(path: str) -> bool:
    parsed = PurePosixPath(path)
    return str(parsed) == path and not parsed.is_absolute() and ".." not in parsed.parts


def _validate(series: Series) -> None:
    if not re.fullmatch("[0-9a-f]{40}", series.pin.commit):
        raise ValueError("the upstream commit must be a full hash of 40 digits")
    for target in series.folders.values():
        if not _stays_inside(target):
            raise ValueError(f"the folder {target!r} must be a plain path inside the upstream tree")
    earlier: set[str] = set()
    for patch in series.patches:
        if not re.fullmatch("[a-z0-9][a-z0-9_-]*", patch.name):
            raise ValueError(f"the patch name {patch.name!r} may hold only lower-case letters, digits, - and _")
        if later := set(patch.depends) - earlier:
            raise ValueError(f"patch {patch.name!r} depends on {min(later)!r}, which does not come before it")
        for file in patch.files:
            folder, _, rest = file.partition("/")
            if folder not in series.folders or not rest or not _stays_inside(file):
                raise ValueError(f"the file {file!r} of patch {patch.name!r} is not inside one of [folders]")
        earlier.add(patch.name)


def _require_unique(series: Series) -> None:
    owned = {
        "patch": [patch.name for patch in series.patches],
        "toggle": [patch.toggle for patch in series.patches if patch.toggle],
        "file": [file for patch in series.patches for file in patch.files],
    }
    for kind, names in owned.items():
        if repeated := [name for name, count in Counter(names).items() if count > 1]:
            raise ValueError(f"the {kind} {repeated[0]!r} is listed twice")
