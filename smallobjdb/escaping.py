"""Escaping of untrusted text (file names, channels, fields) for terminals and line-oriented files."""

import re

# Control characters except tab, CR and LF, and bidirectional overrides and isolates.
_TERMINAL_CONTROLS = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
# Control characters, line separators, surrogates (undecodable bytes) and the noncharacters that XML forbids.
_NOT_LINE_TEXT = re.compile("[\0-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufffe\uffff]")


def escape_terminal_controls(text: str) -> str:
    """Escape only terminal controls, so that the text stays usable by other programs."""
    return _TERMINAL_CONTROLS.sub(_escape_match, text)


def escape_controls(text: str) -> str:
    """For one line of a file. Format characters, such as the zero-width non-joiner, are part of the text and stay."""
    return _NOT_LINE_TEXT.sub(_escape_match, text)


def escape_terminal_line(text: str) -> str:
    """For one line on a terminal: `escape_controls`, with bidirectional overrides escaped too."""
    return text if text.isprintable() else escape_terminal_controls(escape_controls(text))


def _escape_match(match: re.Match[str]) -> str:
    return ascii(match[0])[1:-1]
