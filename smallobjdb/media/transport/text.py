"""Text in DVB tables, whose first bytes select a character set (ETSI EN 300 468, annex A)."""

import unicodedata

_CHARACTER_SETS = {byte: f"iso8859-{byte + 4}" for byte in (1, 2, 3, 4, 5, 6, 7, 9, 10, 11)}
_CHARACTER_SETS |= {0x11: "utf-16-be", 0x12: "euc-kr", 0x13: "gb18030", 0x14: "utf-16-be", 0x15: "utf-8"}
_ISO_8859_BY_NUMBER = 0x10

# The default is ISO 6937, for which Python has no codec. These are its bytes from 0xA0 on, with NUL where it has none.
_ISO_6937 = (
    " ¡¢£€¥#§¤\u2018“«←↑→↓°±²³\u00d7µ¶·÷\u2019”»¼½¾¿"
    "\0\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\0\u030a\u0327\0\u030b\u0328\u030c"
    "―¹®©™♪¬¦\0\0\0\0⅛⅜⅝⅞ΩÆĐªĦ\0ĲĿŁØŒºÞŦŊŉĸæđðħ\u0131ĳŀłøœßþŧŋ\0"
)
_FROM_ISO_6937 = dict(enumerate(_ISO_6937, 0xA0))


def decode_dvb_text(data: bytes) -> str:
    """The text without its control codes. It is empty if its character set is unknown."""
    if not data or data[0] >= 0x20:
        try:
            text = data.decode()  # Some muxers send UTF-8 unannounced, and no accented ISO 6937 is valid as that.
        except UnicodeDecodeError:
            text = _decode_iso_6937(data)
    elif data[0] == _ISO_8859_BY_NUMBER and len(data) > 2 and data[2] in {*range(1, 17)} - {12}:
        text = data[3:].decode(f"iso8859-{data[2]}", "replace")
    else:
        text = data[1:].decode(_CHARACTER_SETS[data[0]], "replace") if data[0] in _CHARACTER_SETS else ""
    return strip_unprintable(text)


def strip_unprintable(text: str) -> str:
    """Keeps the zero-width joiner and non-joiner, which are part of the spelling in Persian and Indic scripts."""
    characters = (char for char in " ".join(text.split()) if char.isprintable() or char in "\u200c\u200d")
    return unicodedata.normalize("NFC", "".join(characters)).strip()


def _decode_iso_6937(data: bytes) -> str:
    """An accent comes before its letter, where Unicode puts it after."""
    text, accent = "", ""
    for character in data.decode("latin-1").translate(_FROM_ISO_6937):
        if unicodedata.combining(character):
            accent = character
        else:
            text, accent = text + character + accent, ""
    return text
