"""Makes the branch, gathers the evidence, and writes the pack."""

import shlex
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from harness import outputs, paths
from harness.errors import UserError
from harness.measure.model_source import ModelSource
from harness.pr import branch as branches
from harness.pr import fix_evidence, fixes, patch_evidence, results, rules
from harness.pr.branch import Branch
from harness.pr.fixes import Fix
from harness.pr.sections import Section, Status
from harness.report import text
from harness.report.tables import Table
from harness.source import commits, tree
from harness.source import series as series_file
from harness.source.series import DRAFTS, Patch, Series

FORMAT = 1


@dataclass(frozen=True)
class Pack:
    """`machines` are the lines on hardware and toolkit, and `sources` the result files."""

    branch: Branch
    contents: str
    machines: list[str]
    evidence: list[Section]
    rules: list[Section]
    sources: Sequence[Path] = ()

    def summary(self) -> list[Table]:
        return [_statuses("Evidence", self.evidence), _statuses("Upstream's rules", self.rules)]

    def failed(self) -> list[str]:
        return [section.title for section in self.evidence + self.rules if section.status is Status.FAILED]

    def write(self, folder: Path) -> None:
        checklist = Path(__file__).with_name("checklist.md").read_text(encoding="utf-8")
        branch = self.branch
        take = {"tree": shlex.quote(str(branch.checkout.path)), "branch": branch.name, "pin": branch.pin}
        pages = {
            "evidence.md": self._evidence(),
            "checklist.md": f"{checklist.format(**take)}\n{text.markdown_table(self.summary()[1])}\n"
            + "".join(f"\n{block}\n" for rule in self.rules for block in _details(rule)),
        }
        with paths.atomic_write(folder) as partial:
            partial.mkdir()
            for name, page in pages.items():
                (partial / name).write_text(f"<!-- ggml-kernels pack, format {FORMAT} -->\n{page}", encoding="utf-8")
            diff = commits.diff(branch.checkout, branch.pin, branch.head)
            (partial / "branch.diff").write_bytes(diff.encode(errors="surrogateescape"))
            for number, source in enumerate(self.sources, 1):
                shutil.copyfile(source, partial / f"result-{number}.json")

    def _evidence(self) -> str:
        machines = self.machines or ["Hardware and toolkit: missing, since nothing was run"]
        blocks = [
            text.bullets([f"Base commit: {self.branch.pin}", f"On the branch: {self.contents}", *machines]),
            text.markdown_table(self.summary()[0]),
            *(block for section in self.evidence for block in _details(section)),
        ]
        return "\n\n".join(blocks) + "\n"


def make(name: str, files: Sequence[Path], model: ModelSource, folder: Path) -> Pack:
    """Write the pack of a patch or a fix to `folder`."""
    patches = series_file.load()
    subject = find(patches, name)
    outputs.require_new(folder, "Name a new folder with -o.")
    with paths.cache_lock():
        made = of_fix(patches, subject, files) if isinstance(subject, Fix) else of_patch(patches, subject, files, model)
        made.write(folder)
    return made


def find(series: Series, name: str) -> Patch | Fix:
    """The patch or the fix that a user named. `fixes/NAME` tells a fix from a patch of the same name."""
    patches, known = {patch.name: patch for patch in series.patches}, fixes.load(series)
    if found := patches.get(name) or known.get(name.removeprefix("fixes/")):
        return found
    raise UserError(
        f"unknown patch {name!r}. The series has: {', '.join(patches)}. The fixes are: {', '.join(known) or 'none'}. "
        f"A draft needs {DRAFTS}."
    )


def of_patch(series: Series, patch: Patch, files: Sequence[Path], model: ModelSource) -> Pack:
    """Results are refused before the branch moves."""
    accepted = results.accept(files, series, patch.name, tree.apply(series))
    branch = branches.of_patch(series, patch.name)
    branch.save()
    return Pack(
        branch,
        ", ".join(each.name for each in series.with_dependencies(patch.name)),
        patch_evidence.machines(accepted),
        patch_evidence.gather(series, patch.name, accepted, model, cuda=branch.changes_cuda or bool(patch.kernels)),
        rules.check(branch, since=branch.parent, has_cases=bool(patch.ops or patch.tests)),
        files,
    )


def of_fix(series: Series, fix: Fix, files: Sequence[Path]) -> Pack:
    if files:
        raise UserError(f"no result holds the fix {fix.name!r}, which is outside the series. Leave out {files[0]}.")
    branch = branches.of_fix(series, fix)
    branch.save()
    machines, evidence = fix_evidence.gather(branch, fix)
    found = rules.check(branch, since=branch.pin, has_cases=True)
    return Pack(branch, f"the fix {fix.name} and its test", machines, evidence, found)


def _statuses(title: str, sections: list[Section]) -> Table:
    return Table(title, ["Item", "Status", "Summary"], [[s.title, s.status, s.summary] for s in sections])


def _details(section: Section) -> list[str]:
    blocks = list(map(text.markdown_table, section.tables))
    if section.notes:
        blocks = [*(blocks or [f"### {section.title}"]), text.bullets(section.notes)]
    return blocks
