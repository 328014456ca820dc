"""Branches on the pin, in a checkout of their own."""

from collections.abc import Sequence
from dataclasses import dataclass

from harness import paths, process
from harness.errors import UserError
from harness.pr import fixes
from harness.pr.fixes import Fix
from harness.source import commits, copies, tree
from harness.source.checkout import Checkout, GitError
from harness.source.patchfile import PatchFile
from harness.source.series import Pin, Series

KEEP_EDITS = "fetch or copy them into your own clone"

# Upstream bans commit messages that a machine wrote, so a patch's own stays off the branch.
_PLACEHOLDER = "PLACEHOLDER: write your own message for {}\n"


@dataclass(frozen=True)
class Branch:
    """`commits` lie on the pin in order. The last is the patch, or the fix without its test."""

    checkout: Checkout
    name: str
    pin: str
    commits: list[str]

    @property
    def head(self) -> str:
        return self.commits[-1]

    @property
    def parent(self) -> str:
        """The pin with the patch's dependencies, or with the fix's test."""
        return [self.pin, *self.commits][-2]

    @property
    def changes_cuda(self) -> bool:
        """Whether the last commit reaches the CUDA backend, so that a CPU cannot exercise it."""
        changed = commits.changed_files(self.checkout, self.parent, self.head)
        return any(path.startswith("ggml/src/ggml-cuda/") for path in changed)

    def save(self) -> None:
        """Point the git branch at the commits, unless someone has moved it."""
        ref, mark = f"refs/heads/{self.name}", f"refs/ggml-kernels/{self.name}"
        if self.checkout.resolve(ref) not in (None, self.head, self.checkout.resolve(mark)):
            raise UserError(
                f"the branch {self.name} has commits of your own, which are left as they are. "
                f"Give it another name: {self.checkout.command(f'branch --move {self.name} NAME')}"
            )
        with process.uninterrupted():
            if self.checkout.resolve(ref) != self.head:
                self.checkout.git("branch", "--force", self.name, self.head)
            self.checkout.git("update-ref", mark, self.head)


def of_patch(series: Series, name: str) -> Branch:
    """One commit for the patch, after one for each that it depends on."""
    checkout, patches = checkout_at(series.pin), series.with_dependencies(name)
    joined = commits.join(checkout, series, patches)
    return _branch(checkout, series.pin, name, [(p.name, commit) for p, commit in zip(patches, joined, strict=True)])


def of_fix(series: Series, fix: Fix) -> Branch:
    """One commit for the test, then one for the fix."""
    checkout, pin, path = checkout_at(series.pin), series.pin.commit, fix.path(series)
    if not path.exists():
        raise UserError(f"{path} is missing. Restore it, or take it out of fixes.toml.")
    with commits.staging(checkout, pin) as stage:
        try:
            stage.apply(PatchFile.read(path).hooks)
        except GitError as error:
            raise UserError(f"the fix {fix.name!r} does not apply to the pin:\n{error}\nMend {path}.") from None
        fixed = stage.tree()
        stage.reset(pin)
        stage.apply(commits.diff(checkout, pin, fixed, [fixes.TESTS]))
        tested = stage.tree()
    if tested == fixed:
        raise UserError(f"{path} changes nothing outside {fixes.TESTS}/, so it holds no fix. Add the fix's hunks.")
    return _branch(checkout, series.pin, f"fixes/{fix.name}", [("the test", tested), ("the fix", fixed)])


def _branch(checkout: Checkout, pin: Pin, name: str, steps: Sequence[tuple[str, str]]) -> Branch:
    made = [pin.commit]
    with commits.staging(checkout, pin.commit) as stage:
        for subject, content in steps:
            stage.reset(content)
            made.append(stage.commit(made[-1], _PLACEHOLDER.format(subject)))
    return Branch(checkout, f"pr/{name}", pin.commit, made[1:])


def checkout_at(pin: Pin) -> Checkout:
    """The branches' checkout. Its builds lie beside it, so that building a fix leaves the series' binaries alone."""
    stock = tree.stock(pin)
    path = paths.home() / "trees" / copies.PR_TREE / stock.path.name
    path.mkdir(parents=True, exist_ok=True)
    checkout = Checkout(path)
    checkout.git("init", "--quiet")
    if not checkout.resolve(pin.commit):
        checkout.fetch(str(stock.path), pin.commit)
    if not checkout.resolve("HEAD"):
        checkout.move_to(pin.commit, KEEP_EDITS)
    copies.watch(checkout)
    return checkout
