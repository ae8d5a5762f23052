"""Showing text from files and exceptions as it is, whatever it would mean to a terminal or to Markdown."""

import re

UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
# An underscore inside a word is not emphasis.
MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]<|&~$]|(?<![^\W_])_|_(?![^\W_])")


def printable(text: str) -> str:
    """One line, with no control characters."""
    return UNPRINTABLE.sub("?", re.sub(r"\s", " ", text))


def markdown_literal(text: str) -> str:
    return MARKDOWN_SYNTAX.sub(r"\\\g<0>", printable(text))
