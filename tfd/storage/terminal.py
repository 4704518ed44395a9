"""Keeps a dataset's text from driving a terminal."""

import re

# Controls, line separators, the marks that reorder text, and the surrogates that stand for non-UTF-8 bytes.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escape(text: str, keep: str = "") -> str:
    """Spell unprintable characters as Python does, except those in `keep`."""
    return _UNPRINTABLE.sub(lambda found: found[0] if found[0] in keep else ascii(found[0])[1:-1], text)
