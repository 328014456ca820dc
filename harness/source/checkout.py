"""A git checkout in the cache, which the harness moves only when no edit would be lost."""

import os
import shlex
import shutil
from pathlib import Path

from harness import process
from harness.errors import UserError
from harness.redact import without_password_of

OLDEST_GIT = "2.28"

APPLIED = "refs/ggml-kernels/applied"
"""Where the harness last left HEAD. Any other HEAD is someone's work."""

# With these, no setting of the user's can change a commit hash or a byte of an exported patch.
_FIXED_ENVIRONMENT = {
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_CONFIG_NOSYSTEM": "1",
    "GIT_CONFIG_COUNT": "0",
    "GIT_CONFIG_PARAMETERS": "",
    "GIT_DEFAULT_HASH": "sha1",
    "GIT_DIFF_OPTS": "--unified=3",
    "GIT_OPTIONAL_LOCKS": "0",
    "HOME": os.devnull,  # Git knows GIT_CONFIG_GLOBAL from 2.32 on.
    "XDG_CONFIG_HOME": os.devnull,
    **{
        f"GIT_{role}_{key}": value
        for role in ("AUTHOR", "COMMITTER")
        for key, value in {
            "NAME": "ggml-kernels",
            "EMAIL": "ggml-kernels@localhost",
            "DATE": "1767225600 +0000",
        }.items()
    },
}


class GitError(UserError):
    """A git command failed. The message is git's own."""


class Checkout:
    """The work tree at `path`."""

    def __init__(self, path: Path) -> None:
        if not shutil.which("git"):
            raise UserError("git is not installed. `harness doctor` gives the command that installs it.")
        import git  # Importing it fails where there is no git, as on the box that runs a bundle.

        self.path = path
        self._git = git.Git(path)

    def git(self, *args: str | Path, index: Path | None = None) -> str:
        """The exact output of a git command. `index` takes the place of the checkout's own index."""
        status, stdout, stderr = self._git.execute(
            ["git", *map(str, args)],
            env=_FIXED_ENVIRONMENT | self._location(index),
            with_extended_output=True,
            with_exceptions=False,
            strip_newline_in_stdout=False,
            start_new_session=True,
        )
        if status != 0:
            raise GitError(stderr.replace("error: ", "").replace("fatal: ", "").strip() or f"git {args[0]} failed")
        return str(stdout)

    def _location(self, index: Path | None = None) -> dict[str, str]:
        folder = self.path / ".git"
        return {
            "GIT_DIR": str(folder),
            "GIT_WORK_TREE": str(self.path),
            "GIT_INDEX_FILE": str(index or folder / "index"),
        }

    def resolve(self, revision: str) -> str | None:
        """The hash of a commit, or None if this checkout lacks it."""
        try:
            return self.git("rev-parse", "--verify", "--quiet", f"{revision}^{{commit}}").strip()
        except GitError:
            return None

    @property
    def head(self) -> str:
        """The commit that is checked out."""
        return self.git("rev-parse", "HEAD").strip()

    @property
    def pin(self) -> str:
        """The upstream commit under HEAD. It is fetched without history, so it is the root."""
        return self.git("rev-list", "--max-parents=0", "HEAD").split()[0]

    @property
    def applied(self) -> str:
        """The commit at which the harness last left the checkout."""
        return self.resolve(APPLIED) or self.pin

    def command(self, arguments: str) -> str:
        """A git command on this checkout, for a user to paste."""
        return f"git -C {shlex.quote(str(self.path))} {arguments}"

    def copy_to(self, path: Path) -> "Checkout":
        """A new checkout with this one's commits and HEAD, and no files yet."""
        # Git clones a shallow repository by packing it anew, which takes many times as long.
        shutil.copytree(self.path / ".git", path / ".git", ignore=shutil.ignore_patterns("index"))
        return Checkout(path)

    def fetch(self, source: str, commit: str) -> None:
        """Fetch one commit. The user's git settings apply here, since a URL may need their proxy or credentials."""
        env = os.environ | self._location() | {"GIT_TERMINAL_PROMPT": "0"}
        if Path(source).is_dir():  # A ban on the file protocol is meant for submodules, and none is fetched.
            env["GIT_ALLOW_PROTOCOL"] = "file"
        fetched = process.run(["git", "fetch", "--quiet", "--no-tags", "--depth=1", "--", source, commit], env=env)
        if fetched.returncode != 0:
            raise GitError(without_password_of(source, fetched.stderr).partition("\n")[0].removeprefix("fatal: "))

    def require_committed(self, remedy: str) -> None:
        """Refuse uncommitted edits. `remedy` says how to keep them."""
        if any((self.path / ".git").glob("rebase-*")):
            raise UserError(f"a rebase is under way in {self.path}. End it with `{self.command('rebase --continue')}`.")
        if changes := self.git("status", "--porcelain", "--untracked-files=all").rstrip():
            raise UserError(
                f"{self.path} has uncommitted edits, which are left as they are:\n{changes}\n"
                f"To keep them, {remedy}. To set them aside: {self.command('stash --include-untracked')}"
            )

    def require_exported(self, remedy: str, *harmless: str) -> None:
        """Refuse anyone's edits and commits, unless HEAD is one of `harmless`. `remedy` says how to keep them."""
        self.require_committed(remedy)
        if self.head not in (self.applied, *harmless):
            raise UserError(
                f"{self.path} has unexported commits, which are left as they are.\n"
                f"To keep them, {remedy}. To drop them: {self.command(f'checkout --detach {self.applied[:12]}')}"
            )

    def move_to(self, commit: str, remedy: str) -> None:
        """Check `commit` out, touching only the files that differ. `remedy` says how to keep edits in the way."""
        if self.resolve("HEAD"):
            self.require_exported(remedy, commit)
        with process.uninterrupted():
            self.git("checkout", "--quiet", "--detach", "--no-overwrite-ignore", commit)
            self.git("update-ref", APPLIED, commit)
