"""Text width estimates. The viewer chooses the font, so they are upper estimates based on Helvetica's proportions."""

import unicodedata
from functools import lru_cache

from sepset.utils.formatting import escape_control_characters

FONT_FAMILY = "Helvetica, Arial, 'Liberation Sans', sans-serif"
_MAX_TEXT_EMS = 24
_GROUP_WIDTH_EMS = {"ijl.,:;'|! ": 0.3, "Iftr()[]/-": 0.38, "mwMW@%": 0.95, "ABCDGHKNOQRU&": 0.76, "EFPSTVXYZ": 0.68}
_ASCII_WIDTH_EMS = {character: width for group, width in _GROUP_WIDTH_EMS.items() for character in group}
_DEFAULT_ASCII_WIDTH_EMS = 0.58
_BOLD_WIDTH_FACTOR = 1.07


def estimate_text_width(text: str, font_size: float, is_bold: bool = False) -> float:
    """Return the width of `text` in the units of `font_size`."""
    return sum(map(_estimate_character_width, text)) * font_size * (_BOLD_WIDTH_FACTOR if is_bold else 1)


def truncate_text(value: object, max_ems: float = _MAX_TEXT_EMS) -> str:
    """Format `value` on one line. Long text is elided in the middle, since names tend to differ at their ends."""
    text = escape_control_characters(value)
    if estimate_text_width(text, 1) <= max_ems:
        return text
    affix_length = 1
    while estimate_text_width(text[: affix_length + 1] + "…" + text[-affix_length - 1 :], 1) <= max_ems:
        affix_length += 1
    return text[:affix_length] + "…" + text[-affix_length:]


@lru_cache(maxsize=4096)
def _estimate_character_width(character: str) -> float:
    """Return the width of `character` in ems."""
    if character.isascii():
        return _ASCII_WIDTH_EMS.get(character, _DEFAULT_ASCII_WIDTH_EMS)
    category = unicodedata.category(character)
    if category in ("Mn", "Me", "Cf"):  # combining marks and format characters
        return 0
    if category == "So":  # symbols, including emoji
        return 1.3
    if character >= "\u0900":  # the scripts of South and East Asia
        return 1.05
    return 0.95 if character.isupper() else 0.72
