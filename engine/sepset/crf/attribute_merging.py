"""Concatenation of the attribute lists of each token, in CSR form."""

import numpy as np

from sepset.learning.expectation.counting import concatenate_ranges
from sepset_kernels.learning.crf_corpus import TokenAttributes


def prepend_attribute(token_attributes: TokenAttributes, attribute: int) -> TokenAttributes:
    """Return `token_attributes` with `attribute`, at the value 1, before each token's other attributes."""
    starts = token_attributes.starts + np.arange(token_attributes.starts.size)
    is_original = np.ones(starts[-1], np.bool_)
    is_original[starts[:-1]] = False
    attributes = np.full(is_original.size, attribute, np.int32)
    attributes[is_original] = token_attributes.attributes
    if not token_attributes.values.size:
        return TokenAttributes(starts, attributes, token_attributes.values)
    values = np.ones(is_original.size)
    values[is_original] = token_attributes.values
    return TokenAttributes(starts, attributes, values)


def merge_attributes(
    left_attributes: TokenAttributes, right_attributes: TokenAttributes, offset: int
) -> TokenAttributes:
    """Return each token's attributes from both arguments, adding `offset` to the indices in `right_attributes`."""
    starts = left_attributes.starts + right_attributes.starts
    left_lengths = np.diff(left_attributes.starts)
    left_indices = concatenate_ranges(starts[:-1], left_lengths)
    right_indices = concatenate_ranges(starts[:-1] + left_lengths, np.diff(right_attributes.starts))
    attributes = np.empty(starts[-1], np.int32)
    attributes[left_indices] = left_attributes.attributes
    attributes[right_indices] = np.where(right_attributes.attributes < 0, -1, right_attributes.attributes + offset)
    values = np.ones(attributes.size if left_attributes.values.size or right_attributes.values.size else 0)
    for source, indices in ((left_attributes, left_indices), (right_attributes, right_indices)):
        if source.values.size:
            values[indices] = source.values
    return TokenAttributes(starts, attributes, values)
