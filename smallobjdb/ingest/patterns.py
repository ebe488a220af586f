"""Parsing a channel, time and fields from the end of a path, as in `{channel}_%Y%m%d_%H%M%S_{programme}`."""

import os
import re
from dataclasses import dataclass
from datetime import UTC, date, datetime
from pathlib import PurePath
from zoneinfo import ZoneInfo

from smallobjdb.errors import UsageError
from smallobjdb.media.time_parsing import parse_time

_TOKEN = re.compile(r"%.?|\{[^{}]*\}|.", re.DOTALL)
_SHORTHANDS = {"%F": "%Y-%m-%d", "%T": "%H:%M:%S", "%R": "%H:%M"}
# The regular expression for each `strptime` code.
_CODE_EXPRESSIONS = {
    **dict.fromkeys("mdHIMSy", r"\d\d"),
    **dict.fromkeys("aAbB", r"[^\W\d_]+"),
    "Y": r"\d{4}",
    "j": r"\d{3}",
    "f": r"\d{1,6}",
    "p": "[AaPp][Mm]",
    "z": r"Z|[+-]\d\d:?\d\d",
    "s": r"\d{1,11}",
}


@dataclass(frozen=True)
class PatternMatch:
    fields: dict[str, str]
    time: float | None


class PathPattern:
    def __init__(self, text: str, zone: ZoneInfo) -> None:
        self.text, self._zone = text, zone
        tokens = [part for token in _TOKEN.findall(text) for part in _TOKEN.findall(_SHORTHANDS.get(token, token))]
        if not tokens:
            raise UsageError("`pattern` must not be empty.")
        self._groups: dict[str, str] = {}
        """The name of the regular expression's group for each code and field."""
        pieces = [
            self._compile_token(token, tokens[max(index - 1, 0) : index + 2]) for index, token in enumerate(tokens)
        ]
        self._expression = re.compile(f"(?:^|/){''.join(pieces)}\\Z")
        self._directory_depth = tokens.count("/")
        self._codes = [token for token in self._groups if token.startswith("%")]
        codes = {code[1] for code in self._codes}
        has_day = "j" in codes or ("d" in codes and codes & set("mbB"))
        if codes and "s" not in codes and not (has_day and codes & set("Yy")):
            raise UsageError(f"The pattern {text!r} has an incomplete date; it needs a year, a month and a day.")
        if ("I" in codes) != ("p" in codes):
            raise UsageError(f"The pattern {text!r} needs both %I and %p, or else %H.")
        self.has_per_file_time = any(token in self._codes for token in _get_tokens_after(tokens, "/"))
        """If false, the files of one directory share a time."""

    def _compile_token(self, token: str, context: list[str]) -> str:
        if token == "*":
            return "[^/]*?"
        if token == "%%" or token[0] not in "%{}":
            return re.escape(token[0])
        if token in self._groups:
            return f"(?P={self._groups[token]})"
        if token[0] == "%":
            if token[1:] not in _CODE_EXPRESSIONS:
                raise UsageError(f"The pattern {self.text!r} contains {token}, which is not a code for a date or time.")
            is_isolated = sum(neighbour[1:] in _CODE_EXPRESSIONS and neighbour[0] == "%" for neighbour in context) == 1
            expression = r"\d\d?" if is_isolated and token[1] in "mdHI" else _CODE_EXPRESSIONS[token[1]]
        elif token[1:-1].strip() in ("", "time", "path"):
            raise UsageError(
                f"The pattern {self.text!r} must name each field, as in {{channel}}, and spell a time as %Y%m%d."
            )
        else:
            expression = "[^/]+?"
        self._groups[token] = f"group{len(self._groups)}"
        return f"(?P<{self._groups[token]}>{expression})"

    def is_match(self, path: str) -> bool:
        return self._search_path(path) is not None

    def _search_path(self, path: str) -> re.Match[str] | None:
        path_suffix = "/".join(PurePath(path).parts[-self._directory_depth - 2 :]).replace("//", "/")
        return self._expression.search(os.path.splitext(path_suffix)[0]) or self._expression.search(path_suffix)  # noqa: PTH122

    def fit(self, path: str) -> PatternMatch:
        """Raises `UsageError` with a clause about the file if `path` does not match or has an invalid time."""
        if not (match := self._search_path(path)):
            raise UsageError(f"its path does not fit the pattern {self.text}")
        fields = {token[1:-1].strip(): match[group] for token, group in self._groups.items() if token[0] == "{"}
        return PatternMatch(fields, self._parse_time_codes({code: match[self._groups[code]] for code in self._codes}))

    def _parse_time_codes(self, texts: dict[str, str]) -> float | None:
        if not texts:
            return None
        try:
            moment: datetime | date
            if "%s" in texts:
                moment = datetime.fromtimestamp(float(f"{texts['%s']}.{texts.get('%f', 0)}"), UTC)
            else:
                # Without a century, `strptime` takes 69 to 99 as the 1900s.
                moment = datetime.strptime(" ".join(texts.values()), " ".join(texts))
                moment = moment if texts.keys() & {"%H", "%I", "%z"} else moment.date()
            return parse_time(moment, self._zone)
        except ValueError:
            raise UsageError(f"the date in its path does not exist: {' '.join(texts.values())}") from None
        except UsageError as error:
            raise UsageError(f"its path gives no usable time ({str(error).rstrip('.')})") from None


def _get_tokens_after(tokens: list[str], separator: str) -> list[str]:
    return tokens[len(tokens) - tokens[::-1].index(separator) :] if separator in tokens else tokens
