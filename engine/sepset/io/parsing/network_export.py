"""Conversion of a Bayesian network to the strings and numeric rows that the format writers need."""

import re
from collections import Counter
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import orjson

from sepset.errors import FormatError
from sepset.models.bayesian import BayesianNetwork
from sepset.models.causal_independence import CompactConditional
from sepset.models.conditional import describe_conditional, needs_density
from sepset.models.table_validation import MAX_TABULATED_ENTRIES
from sepset.models.tabulation import count_table_entries, tabulate_conditional
from sepset.utils.typing import Floats

MAX_SMALL_TABLE_ENTRIES = 2**12
"""A noisy-MAX with up to this many table entries is written as a table, which every program can read."""

_ESCAPE_TRANSLATION = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r"})
_NON_IDENTIFIER_CHARACTER = re.compile(r"\W", re.ASCII)
_NULL_OR_SURROGATE = re.compile("[\0\ud800-\udfff]")
_MARGIN_PIXELS = 40
_COLUMN_SPACING_PIXELS = 140
_LAYER_SPACING_PIXELS = 100


class NoisyMaxParameters(NamedTuple):
    """The parameters of a noisy-MAX distribution.

    Attributes
    ----------
    leak : numpy.ndarray of shape (state_count,)
        The distribution of the variable when no parent has an effect.
    effects : sequence of numpy.ndarray
        For each parent, an array of shape (parent_state_count, state_count).
    highest_first : bool
        Whether the states are ordered from highest to lowest.
    """

    leak: Floats
    effects: Sequence[Floats]
    highest_first: bool

    def find_neutral_states(self) -> list[list[int]]:
        """Find the parent states that have no effect on the variable.

        Returns
        -------
        list of list of int
            For each parent, the indices of those states.
        """
        higher_states = slice(-1) if self.highest_first else slice(1, None)
        return [[code for code, row in enumerate(effect) if not row[higher_states].any()] for effect in self.effects]


class ExportedNode(NamedTuple):
    """One variable of a Bayesian network, with its names and labels converted to strings.

    Attributes
    ----------
    name : str
        The variable.
    labels : list of str
        Its state labels. A continuous variable has none.
    parents : list of str
        Its parents.
    parent_labels : list of list of str
        The state labels of each parent.
    parameters : numpy.ndarray or NoisyMaxParameters
        An array has a row for each assignment of the discrete parents, with the last parent changing fastest. For a
        continuous variable, a row has the intercept, the standard deviation and the weights.
    """

    name: str
    labels: list[str]
    parents: list[str]
    parent_labels: list[list[str]]
    parameters: Any

    def format_rows(self, entry_separator: str, row_separator: str = "\n") -> str:
        """Format the rows of `parameters`, with enough digits to recover each float exactly.

        Parameters
        ----------
        entry_separator : str
            The text between the entries of a row.
        row_separator : str, default a line feed
            The text between rows.

        Returns
        -------
        str
            The rows, without brackets.
        """
        return format_nested_array(self.parameters, entry_separator, row_separator)[2:-2]

    def list_continuous_parents(self) -> list[str]:
        """List the parents that are continuous.

        Returns
        -------
        list of str
            Their names, in the order of `parents`.
        """
        return [parent for parent, labels in zip(self.parents, self.parent_labels, strict=True) if not labels]


def export_nodes(
    model: Any,
    format_name: str,
    invalid_pattern: re.Pattern[str] = _NULL_OR_SURROGATE,
    *,
    supports_continuous: bool = False,
    keeps_noisy_max: Callable[[NoisyMaxParameters, int], bool] | None = None,
) -> list[ExportedNode]:
    """Convert a Bayesian network to the nodes that a writer formats.

    Parameters
    ----------
    model : Model
        The model to export. Its plates are unrolled.
    format_name : str
        The name of the file format, for error messages.
    invalid_pattern : re.Pattern, optional
        A pattern that must not occur in a name or label. By default it matches null characters and surrogates.
    supports_continuous : bool, default False
        Whether the format has continuous variables.
    keeps_noisy_max : callable, optional
        `keeps_noisy_max(parameters, table_entry_count)` returns whether to export a noisy-MAX as
        `NoisyMaxParameters`. By default, every noisy-MAX is converted to a table.

    Returns
    -------
    list of ExportedNode
        One node for each variable, in the model's order.

    Raises
    ------
    FormatError
        If the format cannot represent the model, or one of its names or labels.
    """
    if not isinstance(model, BayesianNetwork):
        raise FormatError(
            f"{format_name} holds only Bayesian networks, not a {type(model).__name__}. Use .uai or .sepset."
        )
    if model.has_densities:
        arrays = model.network_arrays
        for conditional, parent_states in zip(arrays.conditionals, arrays.parent_states, strict=True):
            if needs_density(conditional, parent_states):
                raise FormatError(f"{format_name} cannot represent {describe_conditional(conditional)}. Use .sepset.")
    if model.continuous and not supports_continuous:
        raise FormatError(
            f"{format_name} has no continuous variables, such as {model.continuous[0]!r}. Use .net or .xdsl."
        )
    name_strings = _convert_to_strings(model.variables, format_name, invalid_pattern)
    names = dict(zip(model.variables, name_strings, strict=True))
    label_cache: dict[tuple[str, ...], list[str]] = {}
    labels = {}
    for variable, conditional in model.conditionals.items():
        cache_key = tuple(map(str, conditional.states))  # Equal labels can differ as strings, as True and 1 do.
        if cache_key not in label_cache:
            label_cache[cache_key] = _convert_to_strings(conditional.states, format_name, invalid_pattern)
        labels[variable] = label_cache[cache_key]
    node_parameters = _export_parameters(model, format_name, keeps_noisy_max)
    nodes = []
    for (variable, conditional), parameters in zip(model.conditionals.items(), node_parameters, strict=True):
        parents = conditional.parents
        parent_names = [names[parent] for parent in parents]
        parent_labels = [labels[parent] for parent in parents]
        nodes.append(ExportedNode(names[variable], labels[variable], parent_names, parent_labels, parameters))
    return nodes


def _convert_to_strings(names: Iterable[Any], format_name: str, invalid_pattern: re.Pattern[str]) -> list[str]:
    """Convert names or labels to strings, and raise FormatError unless those are distinct and valid."""
    strings = list(map(str, names))
    for text, occurrence_count in Counter(strings).items():
        if occurrence_count > 1:
            raise FormatError(f"{format_name} cannot distinguish {text} from {text!r}. Rename one of them.")
        match = invalid_pattern.search(text)
        if match:
            raise FormatError(f"{format_name} cannot represent the {match[0]!r} in {text!r}. Rename it.")
    return strings


def _export_parameters(
    model: BayesianNetwork, format_name: str, keeps_noisy_max: Callable[[NoisyMaxParameters, int], bool] | None
) -> list[Any]:
    """Return the table or the `NoisyMaxParameters` of each variable."""
    if model.plate_layout is None and not any(hasattr(declaration, "factorize") for declaration in model.declarations):
        return list(model.tables)
    arrays = model.network_arrays
    parameters: list[Any] = []
    expanded_entry_count = 0
    for conditional, parent_states in zip(arrays.conditionals, arrays.parent_states, strict=True):
        shared_conditional = getattr(conditional, "shared", conditional)
        if keeps_noisy_max and isinstance(shared_conditional, CompactConditional):
            leak, effects = shared_conditional.build_effect_tables(parent_states)
            noisy_max = NoisyMaxParameters(leak, effects, shared_conditional.highest_first)
            if keeps_noisy_max(noisy_max, count_table_entries(conditional, parent_states)):
                parameters.append(noisy_max)
                continue
        if hasattr(conditional, "factorize"):
            expanded_entry_count += count_table_entries(conditional, parent_states)
        if expanded_entry_count > MAX_TABULATED_ENTRIES:
            raise FormatError(
                f"{format_name} needs the full table of {conditional.variable!r}, and such tables would have over "
                f"{MAX_TABULATED_ENTRIES:,} entries. Use .sepset."
            )
        parameters.append(tabulate_conditional(conditional, parent_states))
    return [parameters[index] for index in arrays.conditional_indices.tolist()]


def format_nested_array(table: Floats, entry_separator: str, row_separator: str) -> str:
    """Format an array as nested JSON lists with custom separators, and enough digits to recover each float.

    Parameters
    ----------
    table : numpy.ndarray
        An array of finite floats.
    entry_separator : str
        The replacement for each comma that remains after the row separators are inserted.
    row_separator : str
        The replacement for each `],[`.

    Returns
    -------
    str
        The text, with its outer brackets.
    """
    text = orjson.dumps(np.ascontiguousarray(table), option=orjson.OPT_SERIALIZE_NUMPY).decode()
    return text.replace("],[", row_separator).replace(",", entry_separator)


def quote_string(text: str) -> str:
    """Format text as a C-style string literal.

    Parameters
    ----------
    text : str
        The text to quote.

    Returns
    -------
    str
        The text in double quotes, with backslashes, double quotes and line breaks escaped.
    """
    escaped_text = text if text.isalnum() else text.translate(_ESCAPE_TRANSLATION)
    return f'"{escaped_text}"'


def format_gaussian_mean(row: Sequence[float], parents: Iterable[str]) -> str:
    """Format the mean of a linear Gaussian as a formula.

    Parameters
    ----------
    row : sequence of float
        The intercept, the standard deviation, and a weight for each of `parents`.
    parents : iterable of str
        The identifiers of the continuous parents.

    Returns
    -------
    str
        A formula such as `2.0 - 0.5 * X`.
    """
    terms = [repr(row[0])]
    for weight, parent in zip(row[2:], parents, strict=True):
        sign = "+" if weight >= 0 else "-"
        terms.append(f"{sign} {abs(weight)!r} * {parent}")
    return " ".join(terms)


def assign_identifiers(names: Sequence[str], reserved_words: Container[str] = ()) -> dict[str, str]:
    """Assign a unique ASCII identifier to each name.

    Parameters
    ----------
    names : sequence of str
        Distinct names or labels.
    reserved_words : container of str, default ()
        The keywords of the format, in lower case.

    Returns
    -------
    dict of str to str
        For each name, the name itself if it is a valid identifier, and otherwise a similar identifier.
    """
    if all(
        name.isidentifier() and name.isascii() and name[0] != "_" and name.lower() not in reserved_words
        for name in names
    ):
        return {name: name for name in names}
    stems = {name: _sanitize_name(name) for name in names}
    valid_names = {name for name, stem in stems.items() if name == stem and name.lower() not in reserved_words}
    identifiers = {}
    used_identifiers = set(valid_names)
    collision_counts: Counter[str] = Counter()
    for name, stem in stems.items():
        identifier = stem
        if name not in valid_names:
            while identifier in used_identifiers or identifier.lower() in reserved_words:
                collision_counts[stem] += 1
                identifier = f"{stem}_{collision_counts[stem]}"
        used_identifiers.add(identifier)
        identifiers[name] = identifier
    return identifiers


def is_identifier_for(identifier: str, name: str) -> bool:
    """Return whether `assign_identifiers` can generate an identifier for a name.

    Parameters
    ----------
    identifier : str
        The identifier of a variable in a file.
    name : str
        The original name that the file stores for that variable.

    Returns
    -------
    bool
        False if the variable has been renamed since Sepset wrote the file.
    """
    return bool(re.fullmatch(rf"{_sanitize_name(name)}(?:_\d+)?", identifier))


def compute_node_positions(nodes: Sequence[ExportedNode]) -> dict[str, tuple[int, int]]:
    """Lay out nodes for a graphical editor, by longest-path layering.

    Parameters
    ----------
    nodes : sequence of ExportedNode
        The nodes of a network.

    Returns
    -------
    dict of str to tuple of int
        The x and y coordinates of each node in pixels, with y increasing downward. The keys are in topological order,
        and parents are above their children.
    """
    parents = {node.name: node.parents for node in nodes}
    layers: dict[str, int] = {}
    layer_sizes: dict[int, int] = {}
    positions = {}
    stack = list(reversed(parents))
    while stack:
        name = stack.pop()
        if name in layers:
            continue
        try:
            layer = 1 + max(map(layers.__getitem__, parents[name]), default=-1)
        except KeyError:  # A parent has no layer yet.
            stack += [name, *reversed(parents[name])]
            continue
        layers[name] = layer
        column_index = layer_sizes.get(layer, 0)
        layer_sizes[layer] = column_index + 1
        x = _MARGIN_PIXELS + _COLUMN_SPACING_PIXELS * column_index
        y = _MARGIN_PIXELS + _LAYER_SPACING_PIXELS * layer
        positions[name] = (x, y)
    return positions


def _sanitize_name(name: str) -> str:
    """Return an ASCII identifier that resembles `name` and starts with a letter."""
    stem = _NON_IDENTIFIER_CHARACTER.sub("_", name)
    return stem if stem[:1].isalpha() else f"x{stem}"
