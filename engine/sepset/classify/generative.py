"""The generative classifiers: naive Bayes, and tree-augmented naive Bayes (TAN)."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_is_fitted

from sepset.classify.base import BaseClassifier
from sepset.classify.class_tables import ClassTables
from sepset.classify.naive_bayes import NaiveBayesFit
from sepset.classify.value_ranges import compute_value_ranges
from sepset.data.domain import Domain
from sepset.data.sharded_data import ShardedData
from sepset.data.training_data import TrainingData
from sepset.errors import ImpossibleEvidence
from sepset.graphs.mixed_graph import MixedGraph
from sepset.inference.api import infer
from sepset.io.pickling import IS_PICKLING
from sepset.io.serialization import from_data, to_data_with_fit_info
from sepset.learning.api import fit_training_data
from sepset.learning.default_model import build_default_model
from sepset.learning.optimize.convergence import DEFAULT_MAX_ITERATIONS, DEFAULT_TOLERANCE
from sepset.learning.structure.constraints import GraphConstraints
from sepset.learning.structure.search_runner import SearchRunner
from sepset.learning.structure.selection import create_options, get_registered_object
from sepset.models.bayesian import BayesianNetwork
from sepset.plugin import FitSettings
from sepset.results import build_categorical
from sepset.runtime.options import RESOURCE_OPTIONS, validate_non_negative
from sepset.utils.numerics import log_allowing_zero
from sepset.utils.typing import Flags, Floats


class NaiveBayes(BaseClassifier):
    """A naive Bayes classifier, in which the columns are independent given the class.

    A categorical column has a table of probabilities, and a continuous column has a Gaussian for each class. Missing
    values are summed out.

    Parameters
    ----------
    prior : float, default 1.0
        The pseudo-count for each entry of the categorical columns' tables. It also shrinks the variance of a class with
        few or tied values toward the pooled variance. 0 gives the maximum-likelihood estimate.
    min_sd : float, default 1e-4
        The minimum standard deviation in a class, as a fraction of that of the entire column.
    states : mapping, optional
        The labels of some categorical columns, by column name or index.
    continuous : iterable, default ()
        The names or indices of columns to treat as continuous.
    max_iter : int, default 20000
        The maximum number of iterations. It has no effect here, because the fit has a closed form.
    tol : float, default 1e-9
        The convergence tolerance. It has no effect here either.
    threads : int, optional
        The number of threads of a fit, by default one for each core. The result does not depend on it.
    device : str, default "cpu"
        The device of a fit. It has no effect here, because counting runs on the CPU.
    executor : executor, optional
        The executor that computes the partitions of a Dask frame, as in `ss.fit`.

    Attributes
    ----------
    classes_ : ndarray of shape (classes,)
        The sorted class labels.
    model_ : BayesianNetwork
        The fitted network over the columns and the class.
    target_ : str
        The name of the class variable in `model_`.
    n_features_in_ : int
        The number of training columns.
    feature_names_in_ : ndarray of shape (columns,)
        The column names, if the training frame has string names.
    n_iter_ : int
        The number of iterations, which is 1.

    Examples
    --------
    >>> from sepset.classify import NaiveBayes
    >>> X = [["red", "round"], ["red", None], ["yellow", "long"]]
    >>> classifier = NaiveBayes().fit(X, ["apple", "apple", "banana"])
    >>> classifier.predict([["yellow", "long"]]).tolist()
    ['banana']
    """

    _infers_integer_labels = True

    def __init__(
        self,
        prior: float = 1.0,
        *,
        min_sd: float = 1e-4,
        states: Mapping[Any, Any] | None = None,
        continuous: Any = (),
        max_iter: int = DEFAULT_MAX_ITERATIONS,
        tol: float = DEFAULT_TOLERANCE,
        threads: int | None = None,
        device: str = "cpu",
        executor: Any = None,
    ) -> None:
        self.prior = prior
        self.min_sd = min_sd
        self.states = states
        self.continuous = continuous
        self.max_iter = max_iter
        self.tol = tol
        self.threads = threads
        self.device = device
        self.executor = executor

    def sample(self, count: int = 1, label: Any = None, *, seed: int | None = None) -> tuple[pd.DataFrame, Any]:
        """Draw rows and their classes from the fitted model.

        Parameters
        ----------
        count : int, default 1
            The number of rows.
        label : label, optional
            The class of all rows. By default, each row's class is drawn from the class prior.
        seed : int, optional
            The random seed.

        Returns
        -------
        X : DataFrame of shape (count, columns)
            The rows.
        y : ndarray of shape (count,)
            Their classes.
        """
        check_is_fitted(self)
        frame = infer(self.model_).sample(count, {self.target_: label}, seed=seed)
        return frame.drop(columns=self.target_), self.classes_[frame[self.target_].cat.codes]

    @property
    def model_(self) -> BayesianNetwork:
        """The fitted Bayesian network. Predictions follow a network that is assigned to this attribute."""
        if "model_" not in self.__dict__:  # it is built on first access, because that takes longer than the fit
            check_is_fitted(self, "n_iter_")
            self.__dict__["model_"] = self._naive_fit.build_network()
        return self.__dict__["model_"]  # type: ignore[no-any-return]

    @model_.setter
    def model_(self, model: BayesianNetwork) -> None:
        self.__dict__["model_"] = model
        self.__dict__.pop("_class_tables", None)

    @cached_property
    def _class_tables(self) -> ClassTables:
        return ClassTables.from_network(self.model_)

    def _fit_parameters(self, data: ShardedData) -> bool:
        domain = self._build_model_domain()
        prior = validate_non_negative("prior", self.prior)
        min_sd = validate_non_negative("min_sd", self.min_sd)
        self._naive_fit = NaiveBayesFit(domain, data, _find_varying_columns(domain, data), prior, min_sd)
        self._class_tables = self._naive_fit.build_class_tables()
        self.n_iter_ = 1
        return True

    def _serialize_parameters(self) -> dict[str, Any]:
        return {"model": self.model_ if IS_PICKLING.get() else to_data_with_fit_info(self.model_)}

    def _restore_parameters(self, data: Mapping[str, Any]) -> bool:
        model = data["model"] if isinstance(data["model"], BayesianNetwork) else from_data(data["model"])
        self.model_ = model
        domain = self._build_model_domain()
        if not isinstance(model, BayesianNetwork) or model.plate_layout is not None:
            return False
        if model.variables != domain.variables or model.domain.labels[:-1] != domain.labels[:-1]:
            return False
        # In files of format version 1, a class that is neither str nor int may be text in the model.
        text_labels = tuple(label if isinstance(label, str | int) else str(label) for label in self.classes_.tolist())
        if model.domain.labels[-1] not in (domain.labels[-1], text_labels):
            return False
        for node, rows in zip(model.declarations, model.tables, strict=True):
            if len(node.parents) > 2 or node.parents[-1:] not in ((), (self.target_,)):
                return False
            if not node.states and not rows[:, 1].all():  # a Gaussian whose standard deviation is 0
                return False
        return True

    def _score_encoded_rows(self, data: TrainingData) -> Floats:
        scores, has_missing_parent = self._class_tables.compute_scores(data)
        if has_missing_parent.any():
            incomplete_rows = data.select_rows(np.flatnonzero(has_missing_parent))
            scores[:, has_missing_parent] = self._score_rows_by_inference(incomplete_rows)
        is_possible = scores.max(axis=0) > -np.inf
        if not is_possible.all():
            row_label = data.row_labels[~is_possible][:1].tolist()[0]
            raise ImpossibleEvidence(f"Row {row_label!r} has probability zero in every class. Use a prior above 0.")
        return scores

    def _score_rows_by_inference(self, data: TrainingData) -> Floats:
        """Return the (classes, rows) log posteriors by exact inference, which sums out the missing parents."""
        domain = self.model_.domain
        columns = {}
        for index, codes in enumerate(data.codes):
            name = domain.variables[index]
            if domain.labels[index]:
                columns[name] = build_categorical(codes, domain.labels[index])
            else:
                columns[name] = np.where(codes < 0, np.nan, data.values[data.value_indices[index]])
        posteriors = infer(self.model_).predict_proba(pd.DataFrame(columns), self.target_, impossible="nan")
        return log_allowing_zero(np.nan_to_num(posteriors.to_numpy().T))


class TreeAugmented(NaiveBayes):
    """A tree-augmented naive Bayes classifier, in which each column may also depend on one other column.

    The dependencies form the maximum-likelihood (Chow-Liu) tree given the class. Missing values are summed out.

    Parameters
    ----------
    prior : float, default 1.0
        The pseudo-count for each entry of the categorical columns' tables. It also shrinks the variance of a class with
        few or tied values toward the pooled variance. 0 gives the maximum-likelihood estimate.
    min_sd : float, default 1e-4
        The minimum standard deviation in a class, as a fraction of that of the entire column.
    states : mapping, optional
        The labels of some categorical columns, by column name or index.
    continuous : iterable, default ()
        The names or indices of columns to treat as continuous.
    max_iter : int, default 20000
        The maximum number of EM iterations, which are needed if values are missing.
    tol : float, default 1e-9
        The convergence tolerance of EM, as `tolerance` in `ss.fit`.
    threads : int, optional
        The number of threads of a fit, by default one for each core. The result does not depend on it.
    device : str, default "cpu"
        The device that may run the E-steps of EM, as in `ss.fit`. A pickle or a file omits it.
    executor : executor, optional
        The executor that distributes the fit, as in `ss.fit`.

    Attributes
    ----------
    classes_ : ndarray of shape (classes,)
        The sorted class labels.
    model_ : BayesianNetwork
        The fitted network over the columns and the class.
    target_ : str
        The name of the class variable in `model_`.
    n_features_in_ : int
        The number of training columns.
    feature_names_in_ : ndarray of shape (columns,)
        The column names, if the training frame has string names.
    n_iter_ : int
        The number of EM iterations, or 1 for complete data.

    Examples
    --------
    >>> from sepset.classify import TreeAugmented
    >>> X = [["a", "a"], ["a", "b"], ["b", "a"], ["b", "b"]] * 5
    >>> classifier = TreeAugmented().fit(X, ["same", "different", "different", "same"] * 5)
    >>> classifier.predict([["b", "a"]]).tolist()
    ['different']
    """

    def _fit_parameters(self, data: ShardedData) -> bool:
        domain = self._build_model_domain()
        data = data.persist()
        target_index = len(domain) - 1
        is_varying = _find_varying_columns(domain, data)
        class_edges = [[target_index, child] for child in np.flatnonzero(is_varying[:target_index]).tolist()]
        tree_edges = _find_tree_edges(domain, data, is_varying)
        priors = dict.fromkeys(domain.variables, validate_non_negative("prior", self.prior)) | {self.target_: 0.0}
        settings = FitSettings(data.options, priors, min_sd=validate_non_negative("min_sd", self.min_sd))
        graph = MixedGraph(len(domain), class_edges + tree_edges)
        self.model_ = fit_training_data(build_default_model(domain, graph, is_directed=True), data, settings)
        assert self.model_.fit_info is not None
        self._class_tables = ClassTables.from_network(self.model_)
        self.n_iter_ = max(self.model_.fit_info.iterations, 1)
        return bool(self.model_.fit_info.converged)


def _find_tree_edges(domain: Domain, data: ShardedData, is_varying: Flags) -> list[list[int]]:
    """Return the edges of the Chow-Liu tree over the varying columns, given the class, which is the last variable."""
    target_index = len(domain) - 1
    is_allowed = np.outer(is_varying, is_varying)
    is_allowed[:, target_index] = True
    constraints = GraphConstraints(is_allowed, [()] * len(domain), len(domain))
    search = get_registered_object("method", "chow-liu")
    score = get_registered_object("score", "bic")
    shared_options = {name: data.options.get(name) for name in ("seed", *RESOURCE_OPTIONS)}
    search_options = create_options(search, shared_options | {"common_parents": [domain.variables[-1]]})
    parent_sets = SearchRunner(search, score, None, domain, data, constraints, search_options).run_search()
    edges = [[parent, child] for child, parents in enumerate(parent_sets) for parent in parents]
    return [edge for edge in edges if edge[0] != target_index]


def _find_varying_columns(domain: Domain, data: ShardedData) -> Flags:
    """Return a mask of the variables that are not constant.

    A constant column has no information about the class, and its low-variance Gaussians would dominate the scores.
    """
    is_varying = domain.sizes > 1
    is_varying[domain.sizes == 0] = compute_value_ranges(data) > 0
    return is_varying
