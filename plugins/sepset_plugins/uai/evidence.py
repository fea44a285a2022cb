"""Parsers for UAI evidence and query files: a count, followed by that many (variable, state) pairs or variables."""

from sepset_plugins.uai.tokenizer import TokenStream


def parse_evidence(content: bytes) -> dict[int, int]:
    """Return the observed state of each variable in an evidence file, or raise FormatError."""
    stream = TokenStream(content)
    first_number = stream.read_integer("the number of observed variables") if stream.tokens else 0
    if first_number == 0:  # Evidence is often disabled by setting only its count to 0.
        return {}
    # The older syntax starts with the number of samples. In the newer one, one observation has exactly three tokens.
    has_sample_count = first_number == 1 and len(stream.tokens) not in (1, 3)
    stream.position = 1 if has_sample_count else 0
    evidence: dict[int, int] = {}
    for _ in range(stream.read_integer("the number of observed variables")):
        variable, state = stream.read_integers(2, "an observed variable and its state")
        if evidence.setdefault(variable, state) != state:
            raise stream.create_error(f"variable {variable} is observed in two different states.")
    stream.expect_end(f"one sample of {len(evidence)} observed variables")
    return evidence


def parse_query(content: bytes) -> list[int]:
    """Return the variables in a query file, or raise FormatError."""
    stream = TokenStream(content)
    variable_count = stream.read_integer("the number of query variables")
    variables = stream.read_integers(variable_count, "the query variables")
    stream.expect_end(f"{len(variables)} query variables")
    return variables
