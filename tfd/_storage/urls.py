"""The one URL parser, and the redaction that keeps credentials out of messages."""

from __future__ import annotations

import glob
import os
import re
import urllib.parse
from collections.abc import Iterator, Mapping
from typing import Any

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*(::.*?)?://", re.DOTALL)
_USER = re.compile(r"(?<=://)[^/]*@")
_SECRET_NAMES = re.compile(
    r"key|secret|token|pass|credential|auth|cookie|sas|connection_string", re.IGNORECASE
)

# In a shell command: what announces a credential, and then the shell word that holds it.
_SECRET_OPTION = r"[\w-]*(?:key|secret|token|pass|credential|auth|bearer|cookie|signature|sas)[\w-]*"
_CREDENTIAL = re.compile(
    rf"""((?:(?<=[\s;(|&])|(?<=^pipe:))
        (?: -[a-zA-Z]*[HuUb]\s+(?=(?:'[^']*|"[^"]*|[^\s'"]*)[:=](?!//))  # curl's header, user and cookie
          | -[HuUb](?=(?:'[^']*|"[^"]*|[^\s'"]*)[:=])
          | --(?:header|user|proxy-header|proxy-user|connection-string)(?:=|\s+)
          | (?i:--(?!no-|key[\s=]){_SECRET_OPTION}(?:=|\s+(?!-|\S*://))|{_SECRET_OPTION}=)
          | sshpass\s+-p\s*))
        (?:'[^']*'|"(?:\\.|[^"\\])*"|\\.|[^\s'";|&)])+""",
    re.VERBOSE,
)


def is_url(text: str) -> bool:
    return _URL.match(text) is not None


def is_http(text: str) -> bool:
    return text[:8].lower().startswith(("http://", "https://"))


def is_chained(text: str) -> bool:
    """Return whether a URL names one file system on top of another, as `simplecache::s3://b/key` does."""
    return re.match(r"\w+::", text) is not None


def file_url_path(url: str) -> str:
    """Return the path in a `file://` URL. A `%` starts an escape, unless a name with that sign exists."""
    path = re.sub(r"(?i)^file://(localhost(?=/))?", "", url)
    if (literal := re.match(r".*%[^/]*", path, re.DOTALL)) is None:
        return path
    exists = os.path.lexists(literal[0]) or any(glob.iglob(re.sub(r"\{.*\}|@\d+", "*", literal[0])))
    return path if exists else urllib.parse.unquote(path, errors="surrogateescape")


def split_archive(url: str) -> tuple[str, str, str] | None:
    """Split `zip://member::archive`, or `zip::archive!/member`, into its protocol, archive and member."""
    if found := re.fullmatch(r"(zip|tar|libarchive)://(.*?)::(.+)", url, re.DOTALL):
        return found[1], found[3], found[2].lstrip("/")
    if found := re.fullmatch(r"(zip|tar|libarchive)::(.+)!/(.*)", url, re.DOTALL):
        return found[1], found[2], found[3]
    return None


def protocol_of(url: str) -> str:
    return re.split(r"::|://", url)[0].lower()


def server_of(url: str) -> str:
    """Return a URL's scheme, user and host."""
    return "/".join(url.split("/")[:3])


def path_of(url: str) -> str:
    """Return what follows a URL's host."""
    return url.rpartition("://")[2].partition("/")[2]


def split_query(text: str) -> tuple[str, str]:
    """Split a URL before its "?". Outside HTTP that sign is part of a name or a pattern."""
    path, mark, query = text.partition("?") if is_http(text) else (text, "", "")
    return path, mark + query


def redacted(text: str) -> str:
    """Return a URL without its user, password and query, any of which can be a credential."""
    text = _USER.sub(lambda user: "" if ":" in user[0] or is_http(text) else user[0], text)
    return split_query(text)[0]


def redacted_chain(url: str) -> str:
    """Redact each of the URLs that `::` joins. The `::` of an IPv6 address joins nothing."""
    return "::".join(map(redacted, re.split(r"::(?=\w+:)(?![0-9A-Fa-f:.]*\])", url)))


def masked(text: str) -> str:
    """Drop the user and query of every URL in `text`, and mask the secret arguments of a `pipe:` command."""
    before, pipe, command = text.partition("pipe:")
    text = before + _CREDENTIAL.sub(r"\1***", pipe + command)
    return re.sub(r"(://[^\s?]*)\?[^\s'\"]*", r"\1", re.sub(r"://[^/\s]*@", "://", text))


def _secrets(value: Any, secret: bool = False) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _secrets(item, secret or bool(_SECRET_NAMES.search(str(name))))
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from _secrets(item, secret)
    elif secret and isinstance(value, str):
        yield from (value, value.rpartition(" ")[2])


def scrub(text: str, url: str = "", options: object = None) -> str:
    """Take credentials out of another program's message: any URL's, and those of `url` and `options`."""
    text = re.sub(r"\w+://[^\s'\"]+", lambda found: redacted(found[0]), text)
    secrets = list(_secrets(options))
    if url != redacted(url):
        parts = urllib.parse.urlsplit(url)
        secrets += [parts.query, parts.password or "", *(v for _, v in urllib.parse.parse_qsl(parts.query))]
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, "***") if len(secret) > 3 else text
    return text
