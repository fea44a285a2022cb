"""The UAI model reader. A file has the state counts of the variables, the scopes of the factors, and their tables."""

import contextlib
import math
from itertools import chain

import numpy as np

import sepset as ss
from sepset.plugin import suggestion
from sepset.toolkit import NEGATIVE_TOLERANCE, NetworkBuilder, build_unchecked_factor, may_underflow, parse_floats
from sepset_plugins.uai.decimal_weights import Floats, find_out_of_range_indices, parse_log_weight
from sepset_plugins.uai.dialects import FactorTable, correct_pgmpy_order, correct_pyagrum_order
from sepset_plugins.uai.tokenizer import TokenStream

MAX_UNUSED_STATES = 2**20
"""The maximum total number of states of variables that are in no factor. The file's length does not bound it."""

_MAX_LOG_PROBABILITY_CHANGE = 1e-6  # The published answers have six digits.
_NETWORK_TYPES = ("BAYES", "MARKOV")


def read_model(content: bytes) -> ss.Model:
    """Parse a UAI file as a Bayesian network if it defines one, or else as a Markov network. Or raise FormatError."""
    stream = TokenStream(content)
    is_bayes = _read_network_type(stream) == "BAYES"
    state_counts = _read_state_counts(stream)
    factor_count = stream.read_integer("the number of factors")
    scopes = [_read_scope(stream, factor_index, len(state_counts)) for factor_index in range(factor_count)]
    if sum(state_counts) > MAX_UNUSED_STATES:
        _check_unused_states(stream, state_counts, scopes)
    tables = _read_tables(stream, scopes, state_counts, is_bayes)
    stream.expect_end(f"its {len(tables)} tables")
    tables = correct_pyagrum_order(content, tables, state_counts)
    if is_bayes and len(tables) == len(state_counts) and all(table.scope and not table.is_log for table in tables):
        with contextlib.suppress(ss.FormatError):
            return _build_bayesian_network(tables, state_counts)
        reordered_tables = correct_pgmpy_order(tables, state_counts)
        if reordered_tables is not tables:
            tables = reordered_tables
            with contextlib.suppress(ss.FormatError):
                return _build_bayesian_network(tables, state_counts)
    # The tables are not conditional distributions, so the model is their product.
    factors = [_build_factor(table, state_counts) for table in tables]
    return ss.MarkovNetwork(factors, dict(enumerate(map(range, state_counts))))


def _read_network_type(stream: TokenStream) -> str:
    if not stream.tokens:
        raise stream.create_error("the file is empty. It must start with BAYES or MARKOV.")
    [token] = stream.read_tokens(1, "its start")
    if token.upper() not in _NETWORK_TYPES:
        excerpt = token[:40]
        raise stream.create_error(
            f"expected BAYES or MARKOV, but found {excerpt!r}.{suggestion(excerpt, _NETWORK_TYPES)}"
        )
    return token.upper()


def _read_state_counts(stream: TokenStream) -> list[int]:
    variable_count = stream.read_integer("the number of variables")
    state_counts = stream.read_integers(variable_count, "the numbers of states")
    if not state_counts or 0 in state_counts:
        raise stream.create_error("a model needs at least one variable, and each variable at least one state.")
    return state_counts


def _read_scope(stream: TokenStream, factor_index: int, variable_count: int) -> list[int]:
    description = f"the scope of factor {factor_index}"
    scope = stream.read_integers(stream.read_integer(description), description)
    if max(scope, default=0) >= variable_count:
        raise stream.create_error(
            f"{description} has variable {max(scope)}, but the variables are 0 to {variable_count - 1}."
        )
    if len(set(scope)) < len(scope):
        raise stream.create_error(f"{description} lists a variable twice.")
    return scope


def _check_unused_states(stream: TokenStream, state_counts: list[int], scopes: list[list[int]]) -> None:
    """Raise FormatError if the variables that are in no factor have more than `MAX_UNUSED_STATES` states."""
    used_variables = set(chain.from_iterable(scopes))
    unused_state_count = sum(state_counts) - sum(state_counts[variable] for variable in used_variables)
    if unused_state_count > MAX_UNUSED_STATES:
        message = f"the variables in no factor have {unused_state_count:,} states. The limit is {MAX_UNUSED_STATES:,}."
        # The state counts follow two tokens: the network type and the variable count.
        raise stream.create_error(message, 2 + state_counts.index(max(state_counts)))


def _read_tables(
    stream: TokenStream, scopes: list[list[int]], state_counts: list[int], is_bayes: bool
) -> list[FactorTable]:
    """Read all tables. Their tokens are converted at once, and tables are checked singly only if a value needs it."""
    first_token_index = stream.position
    if not stream.is_fully_split:
        entry_count = sum(math.prod(map(state_counts.__getitem__, scope), start=1.0) for scope in scopes)
        stream.prefetch_tokens(len(scopes) + entry_count, "the tables")
    values = parse_floats(stream.tokens[first_token_index:])
    if is_bayes and values.size and -NEGATIVE_TOLERANCE <= values[values.argmin()] < 0:
        for index in np.flatnonzero(values < 0).tolist():  # These are rounding errors of 1 - sum(others).
            values[index] = 0.0
            stream.tokens[first_token_index + index] = "0"
    are_valid_weights = values.size > 0 and 0 <= values[values.argmin()] <= values[values.argmax()] < math.inf
    needs_range_check = not are_valid_weights or may_underflow(stream.get_split_text())
    values.setflags(write=False)
    tables = []
    for factor_index, scope in enumerate(scopes):
        declared_count = stream.read_integer(f"the size of the table of factor {factor_index}")
        # A float avoids arithmetic on arbitrarily large integers.
        assignment_count = math.prod(map(state_counts.__getitem__, scope), start=1.0)
        if declared_count != assignment_count:
            raise stream.create_error(
                f"the table of factor {factor_index} declares {declared_count:,} entries, but its scope has "
                f"{assignment_count:,.15g} assignments."
            )
        tokens = stream.read_tokens(declared_count, f"the table of factor {factor_index}")
        stop = stream.position - first_token_index
        entries = values[stop - declared_count : stop]
        is_log = False
        if needs_range_check:
            entries, is_log = _validate_weights(stream, tokens, entries, is_bayes)
        tables.append(FactorTable(scope, entries, is_log))
    return tables


def _validate_weights(stream: TokenStream, tokens: list[str], weights: Floats, is_bayes: bool) -> tuple[Floats, bool]:
    """Return `weights` and False or, if a float cannot represent one of `tokens`, their logs and True."""
    out_of_range_indices = find_out_of_range_indices(weights).tolist()
    distinct_tokens = dict.fromkeys(tokens[index] for index in out_of_range_indices)
    log_weight_by_token = {token: _parse_log_token(stream, tokens, token) for token in distinct_tokens}
    # A fitted model can have subnormal probabilities. If a token is the repr of such a float, it is read as that
    # float, so that the model remains a Bayesian network.
    if all(
        log_weight == -math.inf or (is_bayes and token == repr(float(token)))
        for token, log_weight in log_weight_by_token.items()
    ):
        return weights, False
    with np.errstate(all="ignore"):
        log_weights = np.log(weights)
    log_weights[out_of_range_indices] = [log_weight_by_token[tokens[index]] for index in out_of_range_indices]
    return log_weights, True


def _parse_log_token(stream: TokenStream, table_tokens: list[str], token: str) -> float:
    """Return the log of the weight `token`, which is among the `table_tokens` that were last consumed."""
    try:
        return parse_log_weight(token)
    except ValueError as error:
        token_index = stream.position - len(table_tokens) + table_tokens.index(token)
        raise stream.create_error(str(error), token_index) from None


def _build_bayesian_network(tables: list[FactorTable], state_counts: list[int]) -> ss.BayesianNetwork:
    """Build a network, or raise FormatError unless each variable has one normalized table and there is no cycle."""
    builder = NetworkBuilder(lambda _, message: ss.FormatError(message), checks_underflow=False)
    for variable, state_count in enumerate(state_counts):
        builder.declare_variable(variable, range(state_count), None)
    for scope, entries, _ in tables:
        builder.set_parents(scope[-1], scope[:-1], None)
        builder.set_table(scope[-1], entries)
    return builder.build_network(_MAX_LOG_PROBABILITY_CHANGE)


def _build_factor(table: FactorTable, state_counts: list[int]) -> ss.Factor:
    shape = [state_counts[variable] for variable in table.scope]
    if 1 not in shape and not table.is_log:
        return build_unchecked_factor(tuple(table.scope), table.entries.reshape(shape))
    # A variable with one state gets no axis, because there may be more of them than NumPy allows axes.
    entries = table.entries.reshape([state_count for state_count in shape if state_count > 1])
    singleton_states: dict[str | int, list[int]] = {
        variable: [0] for variable in table.scope if state_counts[variable] == 1
    }
    if table.is_log:
        return ss.Factor.from_energy(table.scope, -entries, singleton_states or None)
    return ss.Factor(table.scope, entries, singleton_states or None)
