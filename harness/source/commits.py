"""Makes commits in an index of its own, so that the work tree is untouched until all of them exist."""

import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from harness.errors import UserError
from harness.source.checkout import Checkout, GitError
from harness.source.patchfile import PatchFile
from harness.source.series import Patch, Series, read_text

TRAILER = "Patch: "
"""Starts the last line of a commit message, which names the commit's patch."""


class Stage:
    """A scratch index."""

    def __init__(self, checkout: Checkout, scratch: Path) -> None:
        self._checkout = checkout
        self._index = scratch / "index"
        self._input = scratch / "input"

    def _git(self, *args: str | Path) -> str:
        return self._checkout.git(*args, index=self._index).strip()

    def _file_with(self, text: str) -> Path:
        self._input.write_text(text, encoding="utf-8", errors="surrogateescape")
        return self._input

    def reset(self, revision: str) -> None:
        """Start again from a commit or a tree."""
        self._git("read-tree", revision)

    def apply(self, diff: str, *, reverse: bool = False) -> None:
        """Apply or undo a diff, whose hunks may have moved."""
        if diff:
            self._git("apply", "--cached", "--whitespace=nowarn", *["--reverse"] * reverse, self._file_with(diff))

    def add(self, path: str, text: str) -> None:
        """Add a file."""
        blob = self._git("hash-object", "-w", "--no-filters", self._file_with(text))
        self._git("update-index", "--add", "--cacheinfo", "100644", blob, path)

    def tree(self) -> str:
        """The hash of what is staged."""
        return self._git("write-tree")

    def commit(self, parent: str, message: str) -> str:
        """Commit what is staged, with the fixed author and date."""
        return self._git("commit-tree", "-p", parent, "-F", self._file_with(message), self.tree())


@contextmanager
def staging(checkout: Checkout, start: str) -> Iterator[Stage]:
    """A scratch index that holds the commit `start`."""
    with tempfile.TemporaryDirectory(prefix="ggml-kernels-") as scratch:
        stage = Stage(checkout, Path(scratch))
        stage.reset(start)
        yield stage


def files_in(checkout: Checkout, revision: str) -> set[str]:
    """Every path of a commit or a tree."""
    return set(checkout.git("ls-tree", "-r", "-z", "--name-only", revision).split("\0")[:-1])


def changed_files(checkout: Checkout, before: str, after: str) -> set[str]:
    """The paths that differ between two commits or trees."""
    return set(checkout.git("diff-tree", "-r", "-z", "--name-only", before, after).split("\0")[:-1])


def diff(checkout: Checkout, before: str, after: str, only: Iterable[str] = (".",)) -> str:
    """A diff without `index` lines, whose hashes change with every other patch to the same file."""
    if not (pathspecs := [f":(literal){path}" for path in only]):
        return ""
    return re.sub(r"^index .*\n", "", checkout.git("diff-tree", "-p", before, after, "--", *pathspecs), flags=re.M)


def join(checkout: Checkout, series: Series, patches: Iterable[Patch]) -> list[str]:
    """Join each patch's hooks and files into one commit on top of the pin, and return the commits in order."""
    upstream_files = files_in(checkout, series.pin.commit)
    commits = [series.pin.commit]
    with staging(checkout, series.pin.commit) as stage:
        for patch in patches:
            path = series.patch_path(patch)
            patch_file = PatchFile.read(path)
            try:
                stage.apply(patch_file.hooks)
            except GitError as error:
                raise UserError(
                    f"patch {patch.name!r} does not apply, so the tree is left as it was:\n{error}\n"
                    f"Mend {path}, or add the patch that it builds on to its `depends`, then run `harness apply`."
                ) from None
            if foreign := changed_files(checkout, commits[-1], stage.tree()) - upstream_files:
                raise UserError(f"{path} edits {min(foreign)}, which is not upstream's. New files go in ggml_kernels/.")
            for file in patch.files:
                if (target := series.tree_path(file)) in upstream_files:
                    raise UserError(f"ggml_kernels/{file} would replace upstream's {target}. Give it another name.")
                stage.add(target, read_text(series.source_path(file)))
            commits.append(stage.commit(commits[-1], f"{patch_file.message}\n\n{TRAILER}{patch.name}\n"))
    return commits[1:]
