"""The do-operator: replacing the conditionals of some variables of a Bayesian network."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from sepset.data.domain import Domain, PlateVariable, VariableType
from sepset.data.evidence import Evidence, Likelihood, OneOf
from sepset.data.plate_variables import PlatedDomain
from sepset.errors import EvidenceError
from sepset.models.conditional import is_conditional
from sepset.models.cpt import CPT, build_unchecked_cpt
from sepset.models.gaussian import Gaussian
from sepset.models.plates import Plate, has_lag, map_conditionals
from sepset.utils.names import format_values
from sepset.utils.typing import Name


def apply_interventions(domain: Domain, declarations: Sequence[Any], interventions: Mapping[Any, Any]) -> list[Any]:
    """Return a network's conditionals and plates after `interventions`, which `BayesianNetwork.do` describes.

    A single member of a plate gets a separate conditional, which follows the plates.
    """
    if not hasattr(interventions, "items"):
        raise EvidenceError(f"do takes a dict from variables to their new values, but got {interventions!r}.")
    replacements: dict[int, Any] = {}
    plate_replacements: dict[Name, Any] = {}
    for name, value in interventions.items():
        if isinstance(value, OneOf | Likelihood):
            raise EvidenceError(f"{type(value).__name__} is evidence. Set {name!r} to a label, or to probabilities.")
        plate_variable = domain.find_plate_variable(name)
        if not plate_variable:
            index = domain.get_index(name)
            _add_replacement(replacements, index, _build_conditional(domain, index, value, domain.variables[index]))
        elif _is_array_like(value):
            for index, conditional in _iter_member_conditionals(domain, plate_variable, value):
                _add_replacement(replacements, index, conditional)
        else:
            conditional = _build_conditional(domain, plate_variable.start, value, plate_variable.name)
            plate_replacements[plate_variable.name] = conditional
    new_declarations = []
    for declaration in _replace_plate_conditionals(domain, declarations, plate_replacements):
        if isinstance(declaration, Plate):
            new_declarations.append(declaration)
        else:
            new_declarations.append(replacements.pop(domain.get_index(declaration.variable), declaration))
    return [*new_declarations, *replacements.values()]


def _add_replacement(replacements: dict[int, Any], variable_index: int, conditional: Any) -> None:
    if replacements.setdefault(variable_index, conditional) is not conditional:
        raise EvidenceError(f"{conditional.variable!r} is set twice. Give it once.")


def _replace_plate_conditionals(
    domain: Domain, declarations: Sequence[Any], plate_replacements: Mapping[Name, Any]
) -> list[Any]:
    """Return `declarations` with one new conditional for all members of each variable in `plate_replacements`.

    A new conditional with a lag leaves the variable's conditionals in `first=` unchanged.
    """
    if not plate_replacements or not isinstance(domain, PlatedDomain):
        return list(declarations)
    pending_replacements = dict(plate_replacements)

    def replace_conditional(conditional: Any, is_initial: bool) -> Any:
        name = conditional.variable
        if name not in domain.variables_by_name:  # a conditional for one member, such as "X[3]"
            name = domain.get_containing_variable(domain.get_index(name)).name
        if name not in plate_replacements:
            return conditional
        if is_initial:
            return conditional if any(map(has_lag, plate_replacements[name].parents)) else None
        if name != conditional.variable:
            return None
        return pending_replacements.pop(name, None)

    return map_conditionals(declarations, replace_conditional)


def _iter_member_conditionals(domain: Domain, plate_variable: PlateVariable, values: Any) -> Iterator[tuple[int, Any]]:
    """Yield the index and a point-mass conditional for each member whose element of `values` is not missing."""
    assignment = Evidence(domain, {plate_variable.name: values})
    if assignment.log_weights is not None:
        raise EvidenceError(f"OneOf and Likelihood are evidence. Set the members of {plate_variable.name!r} to labels.")
    labels = plate_variable.labels
    one_hot_rows = {}
    for index in assignment.observed:
        name = plate_variable.get_member_name(index)
        if assignment.values is not None and not labels:
            yield index, _build_point_mass(domain, index, assignment.values.item(index), name)
            continue
        code = assignment.codes.item(index)
        if code not in one_hot_rows:
            one_hot_rows[code] = _build_conditional(domain, index, labels[code], name).tabulate([])
        yield index, build_unchecked_cpt(name, labels, one_hot_rows[code], ())


def _build_point_mass(domain: Domain, variable_index: int, value: float, name: Name) -> Gaussian:
    if domain.get_type(variable_index) is VariableType.COUNT and not (value >= 0 and value.is_integer()):
        raise EvidenceError(f"{name!r} is a count, and takes non-negative integers, but got {value:g}.")
    return Gaussian(name, intercept=value, sd=0)


def _is_array_like(value: Any) -> bool:
    return isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) > 0


def _build_conditional(domain: Domain, variable_index: int, value: Any, name: Name) -> Any:
    """Return the conditional for `name` that `value` specifies: a label, a number, probabilities or a conditional."""
    labels = domain.labels[variable_index]
    if is_conditional(value):
        if (value.variable, tuple(value.states)) != (name, labels):
            constraint = f"have the states {format_values(labels)}" if labels else "be continuous"
            raise EvidenceError(
                f"The new conditional of {name!r} must be for that variable, and {constraint}, but got {value!r}."
            )
        return value
    if domain.get_type(variable_index) is not VariableType.DISCRETE:
        return _build_point_mass(domain, variable_index, domain.parse_continuous_value(variable_index, value), name)
    if hasattr(value, "items"):
        probabilities = {
            domain.encode_label(variable_index, label): probability for label, probability in value.items()
        }
    elif _is_array_like(value):
        return CPT(name, labels, value)
    else:
        probabilities = {domain.encode_label(variable_index, value): 1}
    return CPT(name, labels, [probabilities.get(code, 0) for code in range(len(labels))])
