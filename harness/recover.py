"""Brings commits back from their copies into the tree in which they were made."""

from harness import paths
from harness.errors import UserError
from harness.pr import branch
from harness.source import copies, series, tree


def recover(commit: str) -> str:
    """Restore the copy whose last commit starts with `commit`, and say where it is."""
    found = [copy for copy in copies.listed() if commit and copy.commit.startswith(commit[: len(copy.commit)])]
    if len(found) != 1:
        raise UserError(f"{len(found)} copies end in the commit {commit!r}. Name one that `harness recover` lists.")
    (copy,), pin = found, series.load().pin
    if copy.tree not in (copies.PR_TREE, tree.location(base=False).parent.name):
        remedy = f"Set {series.DRAFTS} as it was then" if copy.tree == "drafts" else f"Unset {series.DRAFTS}"
        raise UserError(f"{copy.commit} was made in the {copy.tree} tree. {remedy}.")
    with paths.cache_lock():
        checkout = branch.checkout_at(pin) if copy.tree == copies.PR_TREE else tree.patched(pin)
        return f"{copy.commit} is {copies.restore(copy, checkout, tree.KEEP_EDITS)} of {checkout.path}"
