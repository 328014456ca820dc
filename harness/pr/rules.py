"""The rules of upstream's CONTRIBUTING.md and review guide that a program can check."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from harness.pr.branch import Branch
from harness.pr.fixes import TESTS
from harness.pr.sections import Section, Status
from harness.source import commits

_PROSE = (".md", ".csv")
_CUDA = (".cu", ".cuh")
_HEADER = "ggml/include/ggml.h"
_OP = re.compile(r"^\s*GGML_(?:UNARY_|GLU_)?OP_(\w+)\s*[,=]", re.MULTILINE)
_BAD_WHITESPACE = re.compile(r"\s$|^ *\t")
_LANES = re.compile(r"threadIdx|\btid\b|lane|warp|__shfl|__ballot", re.IGNORECASE)
_WIDTH = re.compile(r"\b32u?\b|&\s*(31|0x1f)u?\b|>>\s*5\b", re.IGNORECASE)


@dataclass(frozen=True)
class Added:
    """A line that the branch adds. `ends` is false for a file's last line if it has no line end."""

    path: str
    number: int
    text: str
    ends: bool

    def __str__(self) -> str:
        return f"{self.path}:{self.number}: {self.text.strip()}"


def check(branch: Branch, *, since: str, has_cases: bool) -> list[Section]:
    """Check all that the branch adds. The test cases have to come after the commit `since`.

    `has_cases` says whether the patch's entry names cases, which may be upstream's own.
    """
    lines = list(_added(branch))
    code = [line for line in lines if not line.path.endswith(_PROSE)]
    spaced = [line for line in lines if _BAD_WHITESPACE.search(line.text) or not line.ends]
    return [
        _lines("ASCII", Status.FAILED, [line for line in code if not line.text.isascii()], "are not ASCII"),
        _lines("Whitespace", Status.FAILED, spaced, "end in a space or with no newline, or are indented with a tab"),
        _lines(
            "Warp size",
            Status.REVIEW,
            [line for line in code if _fixes_warp_size(line)],
            "seem to fix the warp size, where upstream asks for ggml_cuda_get_physical_warp_size()",
        ),
        _test_cases(commits.changed_files(branch.checkout, since, branch.head), lines, has_cases),
        _op_docs(branch),
    ]


def _added(branch: Branch) -> Iterator[Added]:
    for path in sorted(commits.changed_files(branch.checkout, branch.pin, branch.head)):
        diff = commits.diff(branch.checkout, branch.pin, branch.head, [path])
        for start, hunk in re.findall(r"^@@ \S+ \+(\d+).*\n((?:[-+ \\].*\n)*)", diff, re.MULTILINE):
            new_side = re.findall(r"^([+ ])(.*)\n(\\?)", hunk, re.MULTILINE)
            for number, (sign, text, unended) in enumerate(new_side, int(start)):
                if sign == "+":
                    yield Added(path, number, text, not unended)


def _fixes_warp_size(line: Added) -> bool:
    """The macro WARP_SIZE is 32 on HIP too. A number counts only in a line about threads."""
    code = line.text.partition("//")[0]
    hit = re.search(r"\bWARP_SIZE\b", code) or (_LANES.search(code) and _WIDTH.search(code))
    return line.path.endswith(_CUDA) and bool(hit)


def _lines(title: str, status: Status, found: list[Added], complaint: str) -> Section:
    if not found:
        return Section(title, Status.PASSED, "")
    return Section(title, status, f"{len(found)} of the added lines {complaint}", notes=list(map(str, found)))


def _test_cases(changed: set[str], lines: list[Added], has_cases: bool) -> Section:
    title = "Test cases"
    if tests := sorted(path for path in changed if path.startswith(f"{TESTS}/")):
        includes = (re.match(r'\s*#\s*include "(.*)"', line.text) for line in lines)
        included = tuple(f"/{match[1]}" for match in includes if match)
        if loose := [path for path in tests if path.endswith(".inc") and not path.endswith(included)]:
            return Section(title, Status.FAILED, f"nothing includes {loose[0]}, so its cases never run")
        return Section(title, Status.PASSED, ", ".join(tests))
    if has_cases:
        return Section(title, Status.REVIEW, "it adds none, and relies on upstream's own")
    return Section(title, Status.FAILED, f"it changes nothing in {TESTS}/, and names none of upstream's cases")


def _op_docs(branch: Branch) -> Section:
    title, checkout = "docs/ops", branch.checkout
    changed = commits.changed_files(checkout, branch.pin, branch.head)

    def text(commit: str, path: str) -> str:
        return checkout.git("cat-file", "blob", f"{commit}:{path}") if path in changed else ""

    new = sorted(set(_OP.findall(text(branch.head, _HEADER))) - set(_OP.findall(text(branch.pin, _HEADER))))
    if not new:
        return Section(title, Status.NOT_NEEDED, "it adds no op")
    backends = [path for path in changed if path.startswith("docs/ops/")]
    places = {
        "docs/ops.md": text(branch.head, "docs/ops.md"),
        "docs/ops/*.csv": "".join(text(branch.head, path) for path in backends),
    }
    lacking = [
        f"{place} lacks {op}" for op in new for place, held in places.items() if not re.search(rf"\b{op}\b", held)
    ]
    return Section(title, Status.FAILED if lacking else Status.PASSED, "; ".join(lacking) or ", ".join(new))
