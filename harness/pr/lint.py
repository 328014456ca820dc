"""Compiles the fixes, each alone on the pin, with warnings as errors."""

from pathlib import Path

from harness import paths
from harness.build import strict
from harness.errors import UserError
from harness.pr import branch, fixes
from harness.source import series


def compile_fixes(archs: list[str], only: str | None = None) -> list[Path]:
    """Compile every fix, or the one named, and return the files."""
    patches = series.load()
    known = fixes.load(patches)
    chosen = [fix for name, fix in known.items() if only in (None, name)]
    if not chosen:
        wanted = f"no fix named {only!r}" if only else "no fix"
        raise UserError(f"patches/fixes/fixes.toml lists {wanted}. Its fixes are: {', '.join(known) or 'none'}.")
    files = []
    with paths.cache_lock():
        for fix in chosen:
            made = branch.of_fix(patches, fix)
            made.checkout.move_to(made.head, branch.KEEP_EDITS)
            files += strict.compile_head(made.checkout, archs)
    return files
