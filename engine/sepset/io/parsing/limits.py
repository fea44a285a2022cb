"""Limits that keep the cost of reading a file proportional to the size of the model that it declares."""

MAX_IMPLICIT_ENTRIES = 2**24
"""The maximum total number of table entries that a file defines without listing them."""
MAX_LIST_CHARACTERS = 2**23
"""The maximum length of one list of states or parents."""
MAX_XML_TAGS = 2**23
"""The maximum number of tags in an XML file, which bounds the memory of its element tree."""
LONG_TEXT_CHARACTERS = 2**20
"""Text up to this length is split into tokens without counting them first."""
MAX_EXTRA_TOKENS = 2**20
"""The number of tokens that a distribution may have in addition to its table, as in properties and formulas."""

_MAX_UNCOUNTED_CHARACTERS_PER_TOKEN = 8


def describe_long_list(length: int) -> str:
    """Return the error message for a list of states or parents that exceeds `MAX_LIST_CHARACTERS`.

    Parameters
    ----------
    length : int
        The number of characters in the list.

    Returns
    -------
    str
        A sentence that gives the length and the limit.
    """
    return f"a list of states or parents has {length:,} characters, and the limit is {MAX_LIST_CHARACTERS:,}."


def exceeds_token_count(text: str, start: int, end: int, max_token_count: int) -> bool:
    """Return whether `text[start:end]` has more than `max_token_count` whitespace-separated tokens.

    The result is False, without counting, for text that is short enough to be split cheaply.
    """
    if end - start <= _MAX_UNCOUNTED_CHARACTERS_PER_TOKEN * max_token_count:
        return False
    token_count = 0
    for chunk_start in range(start, end, LONG_TEXT_CHARACTERS):
        chunk_end = min(chunk_start + LONG_TEXT_CHARACTERS, end)
        token_count += len(text[chunk_start:chunk_end].split())
        if token_count > max_token_count:
            return True
    return False
