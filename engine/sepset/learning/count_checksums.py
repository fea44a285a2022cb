"""The record by which an optimizer detects whether the expected counts of a fit are random."""


class CountChecksums(dict[object, int]):
    """A hash of the last counts of each of a backend's engines, by engine. It is an entry of the fit's cache."""
