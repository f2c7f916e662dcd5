"""How URLs are spelt in a request and in a message."""

import re
from urllib.parse import quote

_HOST_AND_REST = re.compile(r"([^/]*//[^/?#]*)(.*)", re.S)
_LONE_PERCENT = re.compile(r"%(?![0-9A-Fa-f]{2})")
_SECRET = re.compile(
    r"([?&][\w.-]*(?:sig|signature|token|credential|key|secret|policy)=)[^&#\s'\"]+|(://[^/\s:@]*:)[^/\s@]+(?=@)",
    re.I,
)


def is_url(path: str) -> bool:
    return "://" in path


def is_web(path: str) -> bool:
    return path.startswith(("http://", "https://"))


def is_s3(path: str) -> bool:
    return path.startswith(("s3://", "s3a://"))


def as_sent(url: str) -> str:
    """Escapes only what a web URL cannot hold, so that a signature stays valid."""
    if not is_web(url) or not (parts := _HOST_AND_REST.fullmatch(url)):
        return url
    host, rest = parts.groups()
    if not host.isascii():
        scheme, _, host = host.partition("//")
        host = f"{scheme}//{host.encode('idna').decode()}"
    return host + quote(_LONE_PERCENT.sub("%25", rest), "%!#$&'()*+,/:;=?@[]", errors="surrogateescape")


def redact(text: str) -> str:
    """The text without the signatures, tokens and passwords of the URLs in it."""
    return _SECRET.sub(lambda found: f"{found[1] or found[2]}***", text)
