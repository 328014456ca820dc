"""Turns the `--upstream` and `--to` of a rebase into a pin that a fresh clone of the project can fetch."""

import re
from dataclasses import replace
from pathlib import Path

from harness import process
from harness.console import note
from harness.errors import UserError
from harness.redact import redacted
from harness.source import download
from harness.source.checkout import Checkout, GitError
from harness.source.series import Pin

PACKAGE = re.compile(r"\w[\w.-]*==[\w.!+]+")
_SUBDIR = "vendor/llama.cpp"


def _ask(clone: Path, *args: str) -> str:
    """The first line of git's answer about a user's clone, which is empty if it has none."""
    return process.run(["git", "-C", clone, *args]).stdout.partition("\n")[0]


def _public(url: str) -> str:
    """A URL that has to go on working, so an @ in its path stays."""
    return redacted(url) if re.match(r"[^/]*//[^/]*@", url) else url


def _fetch(checkout: Checkout, source: str, ref: str, shown: str) -> str:
    note(f"fetching {ref} from {shown}")
    try:
        checkout.fetch(source, ref)
    except GitError as error:
        raise UserError(
            f"cannot get {ref} from {shown}: {error}\n"
            "--upstream takes a clone or URL of llama.cpp, or llama-cpp-python==VERSION. "
            "--to takes a branch, a tag or a commit, whose hash has to be whole for a URL."
        ) from None
    return checkout.git("rev-parse", "FETCH_HEAD^{commit}").strip()


def _published_at(clone: Path, commit: str) -> str:
    """The URL of a remote from which the clone has the commit, or else the clone's own path."""
    branch = _ask(clone, "for-each-ref", "--contains", commit, "--format=%(refname:lstrip=2)", "refs/remotes")
    return (branch and _ask(clone, "config", f"remote.{branch.partition('/')[0]}.url")) or str(clone)


def fetch(checkout: Checkout, upstream: str, ref: str | None) -> Pin:
    """Fetch the commit into `checkout`, and return it with its source."""
    local = Path(upstream).expanduser().resolve()
    if local.exists():
        ref = ref or "HEAD"
        named = _ask(local, "rev-parse", "--verify", "--quiet", "--end-of-options", f"{ref}^{{commit}}")
        commit = _fetch(checkout, str(local), named or ref, upstream)
        return Pin(commit, url=_public(_published_at(local, commit)))
    if not PACKAGE.fullmatch(upstream):
        url = _public(upstream)
        return Pin(_fetch(checkout, upstream, ref or "HEAD", url), url=url)
    if ref:
        raise UserError(f"{upstream} carries one commit. Leave --to out, or pass --upstream a clone or URL.")
    pin = Pin("", upstream, download.sha256(download.fetch(upstream)), _SUBDIR)
    with download.repository(pin) as source:
        return replace(pin, commit=_fetch(checkout, source, "HEAD", upstream))
