"""Copies, outside the cache, of the commits that people make in its trees. A git hook writes them as bundles."""

from dataclasses import dataclass
from pathlib import Path

from harness import paths, process
from harness.console import note
from harness.errors import UserError
from harness.source.checkout import APPLIED, Checkout, GitError

PR_TREE = "pr"

_STASH = "refs/stash"


@dataclass(frozen=True)
class Copy:
    """A bundle, named after its tree, its last commit and that commit's subject."""

    path: Path

    @property
    def tree(self) -> str:
        return self.path.name.split("-")[0]

    @property
    def commit(self) -> str:
        return self.path.name.split("-")[1]

    @property
    def subject(self) -> str:
        return self.path.stem.split("-", 2)[2]


def folder() -> Path:
    return paths.state() / "commits"


def listed(tree: str = "*") -> list[Copy]:
    """The copies of one tree or of all, the newest last."""
    return list(map(Copy, sorted(folder().glob(f"{tree}-*-*.bundle"), key=lambda path: path.stat().st_mtime_ns)))


def watch(checkout: Checkout) -> None:
    """Have git copy every commit that is made in the checkout from now on, and copy those that it has."""
    tree, hook = checkout.path.parent.name, checkout.path / ".git" / "hooks" / "reference-transaction"
    script = Path(__file__).with_name("keep.sh").read_text(encoding="utf-8").encode()
    known = checkout.git("config", "--default=", "ggml-kernels.copies").rstrip("\n") == str(folder())
    if known and hook.is_file() and hook.read_bytes() == script:
        return
    if earlier := listed(tree):
        note(f"`harness recover` lists your own commits to the {tree} tree, of which there are {len(earlier)} copies")
    paths.write_if_changed(hook, script)
    hook.chmod(0o755)
    for key, value in (("core.hooksPath", hook.parent), ("ggml-kernels.tree", tree), ("ggml-kernels.copies", folder())):
        checkout.git("config", key, value)
    refs = checkout.git("for-each-ref", "--format=- %(objectname) %(refname)", "refs/heads", _STASH)
    process.run([hook, "committed"], cwd=checkout.path, input=f"- {checkout.head} HEAD\n{refs}")


def drop_exported(checkout: Checkout) -> None:
    """Delete the copies of HEAD and its ancestors, which the repository now holds."""
    exported = checkout.git("rev-list", "HEAD").split()
    for copy in listed(checkout.path.parent.name):
        if any(commit.startswith(copy.commit) for commit in exported):
            copy.path.unlink(missing_ok=True)


def restore(copy: Copy, checkout: Checkout, remedy: str) -> str:
    """Put the commits where they were, and say where that is. `remedy` says how to keep work that is in the way."""
    try:
        lines = checkout.git("bundle", "unbundle", copy.path).splitlines()
    except GitError as error:
        raise UserError(f"cannot read {copy.path}: {error}\nIt needs the pin on which its commits were made.") from None
    heads = {ref: commit for commit, ref in map(str.split, lines)}
    applied = heads.pop(APPLIED, checkout.pin)
    ((ref, commit),) = heads.items()
    if ref == _STASH:
        checkout.git("stash", "store", "--message", copy.subject, commit)
        return "the stash"
    if checkout.path.parent.name == PR_TREE:
        branch = ref.removeprefix("refs/heads/")
        if ref == "HEAD" or checkout.resolve(ref) not in (None, commit):
            branch = f"recovered-{copy.commit}"
        if checkout.resolve(f"refs/heads/{branch}") != commit:
            checkout.git("branch", branch, commit)
        return f"the branch {branch}"
    checkout.require_exported(remedy, commit)
    with process.uninterrupted():
        checkout.git("checkout", "--quiet", "--detach", "--no-overwrite-ignore", commit)
        # `export` finds what was edited by this ref, so it goes back too.
        checkout.git("update-ref", APPLIED, applied)
    return "HEAD"
