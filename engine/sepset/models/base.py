"""The base class of all models."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping
from functools import cached_property
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, ClassVar, SupportsIndex

import numpy as np

from sepset.data.domain import Domain
from sepset.data.evidence import Evidence
from sepset.errors import EvidenceError, ModelError
from sepset.graphs.base import GraphQueryMixin
from sepset.models.array_form import ArrayForm
from sepset.models.factor import Factor
from sepset.utils.names import format_values
from sepset.utils.typing import Indices, Labels, Name

if TYPE_CHECKING:
    import networkx as nx

    from sepset.models.fit_info import FitInfo
    from sepset.models.loglinear import LogLinear
    from sepset.models.markov import MarkovNetwork
    from sepset.models.parameter_count import ParameterCount


class Model(GraphQueryMixin):
    """An immutable distribution over named variables, proportional to the product of its factors.

    A subclass passes its variables to this constructor, and defines `factors` and `to_data`. It sets its attributes
    through `vars(self)`, because assignment raises `AttributeError`.

    Parameters
    ----------
    states : mapping
        The tuple of labels of each variable, by name. A continuous variable has an empty tuple.

    Attributes
    ----------
    domain : Domain
        The variables and their labels, with the indices that arrays use.
    normalized : bool
        Whether the product of the factors is known to sum to 1. It is a class attribute.
    fit_info : FitInfo or None
        The diagnostics of the fit, for a model that `ss.fit` returned.
    has_densities : bool
        Whether a conditional has only a density, and so is neither a table nor a Gaussian.

    Raises
    ------
    ModelError
        If there is no variable, or if a name is not a str or an int.
    """

    normalized: ClassVar[bool] = False

    domain: Domain
    fit_info: FitInfo | None = None
    has_densities: bool = False

    def __init__(self, states: Mapping[Name, Labels]) -> None:
        if not states:
            raise ModelError(f"A {type(self).__name__} needs at least one variable.")
        vars(self)["domain"] = Domain(states)

    @cached_property
    def variables(self) -> tuple[Name, ...]:
        """The names of the variables, in order."""
        return tuple(self.domain.variables)

    @cached_property
    def states(self) -> Mapping[Name, Labels]:
        """The labels of each discrete variable, by name."""
        named_labels = zip(self.domain.variables, self.domain.labels, strict=True)
        return MappingProxyType({name: labels for name, labels in named_labels if labels})

    @cached_property
    def continuous(self) -> tuple[Name, ...]:
        """The names of the numeric variables, which are continuous or counts."""
        return tuple(self.domain.variables[index] for index in np.flatnonzero(self.domain.is_numeric).tolist())

    @cached_property
    def auxiliary_model(self) -> Model | None:
        """An equivalent model with smaller tables, whose auxiliary variables come last, or None if there is none."""
        return None

    @cached_property
    def arrays(self) -> ArrayForm:
        """The array form, which is lowered on first use. Its variables and factors are in the model's order."""
        return self.lower()

    def energy(self, assignment: Any) -> Any:
        """Compute the negative log of the factor product at a complete assignment.

        Parameters
        ----------
        assignment : mapping, DataFrame or array_like
            A label for every variable, such as a result of `mpe`, or a frame with an assignment in each row. A
            `PairwiseMRF` also takes an array of labels.

        Returns
        -------
        float or pandas.Series
            The energy, or that of each row of a frame. It is inf for an assignment of weight zero.

        Raises
        ------
        EvidenceError
            If a variable has no label, or a label is invalid.
        Unsupported
            If the model has continuous variables.

        Examples
        --------
        >>> import sepset as ss
        >>> round(ss.examples.misconception().energy({"A": 1, "B": 1, "C": 0, "D": 1}), 3)
        -11.513
        """
        from sepset.models.energy import compute_energy

        return compute_energy(self.domain, self.arrays, assignment)

    def to_markov(self) -> MarkovNetwork:
        """Convert the model to the Markov network of the same factors.

        Returns
        -------
        MarkovNetwork
            A model that gives every assignment the same weight. That of a Bayesian network has the moral graph, and
            its partition function is 1.
        """
        from sepset.models.markov import MarkovNetwork

        return MarkovNetwork(self.factors, self.states)

    def to_log_linear(self) -> LogLinear:
        """Convert the model to a log-linear model that gives every assignment the same weight.

        Returns
        -------
        LogLinear
            A model with an indicator feature for each table entry that is not 1, weighted by that entry's energy.
        """
        from sepset.models.loglinear import convert_factors_to_log_linear

        return convert_factors_to_log_linear(self.factors, self.states)

    def parameter_count(self) -> ParameterCount:
        """Count the free parameters of the model, and those of an unrestricted distribution of the same variables.

        Returns
        -------
        ParameterCount
            A named tuple of the two integers `free` and `full_joint`.

        Examples
        --------
        >>> import sepset as ss
        >>> ss.examples.student().parameter_count()
        <15 free parameters; the full joint has 47>
        """
        from sepset.models.parameter_count import ParameterCount, count_full_joint_parameters

        return ParameterCount(self.count_free_parameters(), count_full_joint_parameters(self.domain.sizes))

    def count_free_parameters(self) -> int:
        """Count the free parameters that `parameter_count` reports.

        Returns
        -------
        int
            The dimension of the set of distributions that factors over the model's scopes can represent.
        """
        from sepset.models.parameter_count import count_scope_parameters

        form = self.arrays
        scopes = (form.scope(factor_index).tolist() for factor_index in range(form.factor_count))
        return count_scope_parameters(form.sizes, scopes)

    def by_index(self, frame: Any, name: Name) -> Any:
        """Collect the columns of a plate variable's members into one array.

        Parameters
        ----------
        frame : pandas.DataFrame
            A frame with a column for each member, such as a sample.
        name : str or int
            The name of a variable in a plate.

        Returns
        -------
        numpy.ndarray
            An array with an axis for the rows, followed by one for each plate.

        Raises
        ------
        EvidenceError
            If `name` is not a variable in a plate.
        """
        plate_variable = self.domain.find_plate_variable(name)
        if plate_variable is None:
            raise EvidenceError(f"{name!r} is not the name of a variable in a plate.")
        member_names = list(plate_variable.iter_member_names())
        rows = frame[member_names].to_numpy().tolist()  # so that NumPy infers the dtype from the labels
        return np.array(rows).reshape(len(frame), *plate_variable.shape)

    @property
    @abstractmethod
    def factors(self) -> tuple[Factor, ...]:
        """The factors whose product is proportional to the distribution."""

    @property
    def graph(self) -> nx.Graph[Name]:
        """The structure, as a new networkx graph. By default, the variables of each factor form a clique."""
        return self.to_markov().graph

    def lower(self) -> ArrayForm:
        """Build the array form, which `arrays` caches.

        Returns
        -------
        ArrayForm
            By default, the form of `factors`.
        """
        return self.to_markov().arrays

    @abstractmethod
    def to_data(self) -> dict[str, Any]:
        """Serialize the model to built-in types.

        Returns
        -------
        dict
            Nested lists, dicts, strings and numbers, from which `ss.from_data` rebuilds the model exactly.
        """

    def _get_factor_scopes(self) -> tuple[Indices, Indices]:
        return self.arrays.scope_starts, self.arrays.scope_variables

    def _find_observed_indices(self, observations: Any) -> Indices:
        if hasattr(observations, "items"):
            return np.array(Evidence(self.domain, observations).observed)
        return super()._find_observed_indices(observations)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        reduction = super().__reduce_ex__(protocol)
        if self.fit_info is None:
            return reduction
        return (*reduction, {"fit_info": self.fit_info})

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"A {type(self).__name__} is immutable. Build a new one instead.")

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {len(self.domain):,} variables: {format_values(self.domain.variables)}>"
