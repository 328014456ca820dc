"""Keeps the credentials in URLs out of messages, logs and results."""

import re

# A path that was made from a URL has one slash left. A password may hold any sign, and a token may stand alone.
_CREDENTIALS = re.compile(
    r"(?P<scheme>\b[a-z][a-z0-9+.-]*:/+)(?P<user>[^\s/:]*(?::(?P<password>\S*))?)@", re.IGNORECASE
)


def redacted(text: str) -> str:
    """The text without the credentials of its URLs. SSH keeps its user name, which is needed and is no secret."""

    def harmless(match: re.Match[str]) -> str:
        if "ssh" in match["scheme"].lower():
            return f"{match['scheme']}{match['user'].partition(':')[0]}@"
        return match["scheme"]

    return _CREDENTIALS.sub(harmless, text)


def without_password_of(url: str, text: str) -> str:
    """Also hide the pieces of a password that a program took for a host or a port, and printed alone."""
    text = text.replace(url, redacted(url))
    match = _CREDENTIALS.match(url)
    for piece in re.findall(r"[^@/:?#]+", (match and match["password"]) or ""):
        text = re.sub(rf"(?<!\w){re.escape(piece)}(?!\w)", "***", text)
    return redacted(text)
