"""patches/NAME.patch: a commit message, then the patch's hooks into upstream's files as a diff."""

import re
from dataclasses import dataclass
from pathlib import Path

from harness.errors import UserError
from harness.source.series import read_text

_SUBJECT = "Subject: "


@dataclass(frozen=True)
class PatchFile:
    """`hooks` is empty for a patch that only adds files."""

    message: str
    hooks: str

    @classmethod
    def read(cls, path: Path) -> "PatchFile":
        """Parse the file at `path`."""
        text = read_text(path)
        header, *diff = re.split(r"^(?=diff --git |--- a/)", text, maxsplit=1, flags=re.MULTILINE)
        message = header.removeprefix(_SUBJECT).strip()
        if not header.startswith(_SUBJECT) or not message:
            raise UserError(f"{path} must start with a line such as `{_SUBJECT}cuda: what the patch does`.")
        hooks = "".join(diff)
        return cls(message, hooks.removesuffix("\n") + "\n" if hooks else "")

    def text(self) -> str:
        """The file's content."""
        return f"{_SUBJECT}{self.message}\n" + (f"\n{self.hooks}" if self.hooks else "")
