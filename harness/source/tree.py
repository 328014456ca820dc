"""The stock and the patched checkout in the cache."""

from pathlib import Path

from harness import paths
from harness.console import note
from harness.errors import UserError
from harness.source import commits, copies, download
from harness.source.checkout import APPLIED, Checkout, GitError
from harness.source.series import Pin, Series, chosen_drafts, load

KEEP_EDITS = "commit them (`git commit --fixup` names their patch) and run `harness export`"
TREE_BYTES = 500_000_000

_KEEP_STOCK_EDITS = "move them to the patched tree, since this one has to stay upstream's"
_SELECTION = "ggml-kernels.only"


def location(*, base: bool) -> Path:
    """Where the stock or the patched tree is, or will be. Its builds lie beside it.

    A series with drafts has a tree of its own, so that trying them costs the plain series no rebuild.
    """
    if paths.bundle_root():
        raise UserError("a bundle carries binaries but no source tree. Run this command in a checkout of ggml-kernels.")
    return paths.home() / "trees" / ("base" if base else "drafts" if chosen_drafts() else "patched") / "llama.cpp"


def _fetch_pin(checkout: Checkout, pin: Pin, upstream: str | None) -> None:
    if upstream is None:
        with download.repository(pin) as default:
            _fetch_pin(checkout, pin, default)
        return
    local = Path(upstream).expanduser()
    source = str(local.resolve()) if local.exists() else upstream
    note(f"fetching llama.cpp {pin.commit[:12]}")
    try:
        checkout.fetch(source, pin.commit)
    except GitError as error:
        raise UserError(
            f"cannot get the pinned commit {pin.commit} from {upstream}: {error}\n"
            "Pass --upstream a clone or URL of llama.cpp that has this commit (`git fetch` updates a clone)."
        ) from None


def stock(pin: Pin, upstream: str | None = None) -> Checkout:
    """The pristine checkout, made or verified. A named `upstream` must have the pin even when it is cached."""
    path = location(base=True)
    with paths.cache_lock():
        if not path.exists():
            paths.require_space(path, TREE_BYTES)
            with paths.atomic_write(path) as partial:
                partial.mkdir()
                fresh = Checkout(partial)
                fresh.git("init", "--quiet")
                _fetch_pin(fresh, pin, upstream)
                fresh.move_to(pin.commit, _KEEP_STOCK_EDITS)
            return Checkout(path)
        checkout = Checkout(path)
        if upstream is not None or not checkout.resolve(pin.commit):
            _fetch_pin(checkout, pin, upstream)
        checkout.move_to(pin.commit, _KEEP_STOCK_EDITS)
    return checkout


def stock_tree() -> Path:
    """The folder of the pristine checkout. Once it is there, this needs neither the lock nor git."""
    pin, path = load().pin, location(base=True)
    head = path / ".git" / "HEAD"
    return path if head.is_file() and head.read_text(encoding="utf-8").strip() == pin.commit else stock(pin).path


def patched(pin: Pin, upstream: str | None = None) -> Checkout:
    """The patched checkout as it is, or at the pin if it is new. The caller holds the cache's lock."""
    pristine, path = stock(pin, upstream), location(base=False)
    if not path.exists():
        paths.require_space(path, TREE_BYTES)
        with paths.atomic_write(path) as partial:
            pristine.copy_to(partial).git("reset", "--quiet", "--hard", APPLIED)
    checkout = Checkout(path)
    if not checkout.resolve(pin.commit):
        checkout.fetch(str(pristine.path), pin.commit)
    copies.watch(checkout)
    return checkout


def apply(series: Series, *, only: str | None = None, upstream: str | None = None) -> Checkout:
    """Bring the patched tree to the whole series, or to the patch `only` and its dependencies."""
    patches = series.patches if only is None else series.with_dependencies(only)
    with paths.cache_lock():
        checkout = patched(series.pin, upstream)
        before = checkout.head
        head = [series.pin.commit, *commits.join(checkout, series, patches)][-1]
        checkout.move_to(head, KEEP_EDITS)
        checkout.git("config", _SELECTION, only or "")
    if head != before:
        note(f"applied {', '.join(patch.name for patch in patches)}: {head[:12]}")
    return checkout


def selection() -> str | None:
    """The `only` of the last apply."""
    path = location(base=False)
    return (Checkout(path).git("config", "--default=", _SELECTION).strip() or None) if path.exists() else None


def require_exported() -> None:
    """Refuse work in the patched trees that the repository does not have."""
    for name in ("patched", "drafts"):
        if (path := paths.home() / "trees" / name / "llama.cpp").exists():
            Checkout(path).require_exported(KEEP_EDITS)
