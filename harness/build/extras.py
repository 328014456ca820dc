"""The parts of upstream's release that need more than a compiler: HTTPS, and the chat page."""

import shutil
from dataclasses import dataclass

from packaging.version import Version

from harness import process
from harness.build import conda, native
from harness.build.cmake import BuildFolder
from harness.errors import UserError

_OLDEST_NODE = "22.17"
_OPENSSL_3 = "#include <openssl/ssl.h>\n#if OPENSSL_VERSION_MAJOR < 3\n#error\n#endif\n"


@dataclass(frozen=True)
class Gap:
    """A part that this machine cannot build."""

    part: str
    cause: str
    remedy: str

    def __str__(self) -> str:
        return f"no {self.part}: {self.cause}. {self.remedy}"


def https_gap() -> Gap | None:
    """Upstream would leave HTTPS out with a warning among hundreds of lines."""
    if process.run([native.compiler(), "-E", "-xc++", "-"], input=_OPENSSL_3).returncode == 0:
        return None
    return Gap("HTTPS or -hf", "the headers of OpenSSL 3 are missing", "sudo apt install libssl-dev")


def _has_node() -> bool:
    if not (shutil.which("node") and shutil.which("npm")):
        return False
    answer = process.run(["node", "--version"])
    return answer.returncode == 0 and Version(answer.stdout.partition("-")[0]) >= Version(_OLDEST_NODE)


def chat_page_gap() -> Gap | None:
    """The page is built with npm."""
    if _has_node() or conda.can_give(conda.location("node")):
        return None
    remedy = f"Install that, or {conda.CLIENT}, with which the harness sets it up"
    return Gap("chat page", f"it needs Node.js {_OLDEST_NODE} or later with npm", remedy)


def build_chat_page(folder: BuildFolder) -> Gap | None:
    """Build the page alone. Upstream's step succeeds even if npm fails, and leaves the server without one."""
    try:
        if not _has_node():
            folder.prefer(conda.ensure(conda.location("node"), ["nodejs=24"]))
    except UserError as error:
        return Gap("chat page", str(error), f"Install Node.js {_OLDEST_NODE} or later")
    folder.build(["llama-ui-assets"])
    if (folder.path / "ui/apps/chat/dist/index.html").exists():
        return None
    return Gap("chat page", "npm could not download its packages or build it", f"Its messages are in {folder.log}")
