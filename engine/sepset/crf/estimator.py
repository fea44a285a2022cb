"""The scikit-learn estimator for linear-chain and skip-chain conditional random fields."""

import dataclasses
from collections.abc import Mapping
from itertools import repeat
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_is_fitted

from sepset.crf import features as text_features
from sepset.crf.parameter_layout import ParameterLayout
from sepset.crf.results import EXACT_INFO, LogProbabilities, Predictions, mark_estimated
from sepset.crf.sequences import RaggedPredictions, SequenceBatch
from sepset.crf.skip_edges import find_mentions, resolve_key_function
from sepset.crf.skip_training import train_skip_weights
from sepset.crf.tag_schemes import compute_token_accuracy, encode_training_labels
from sepset.crf.tagger import Tagger
from sepset.crf.token_columns import TokenColumnsReader
from sepset.crf.token_readers import create_reader
from sepset.crf.training import train_chain_weights
from sepset.crf.weights import ChainWeights, LabeledCorpus, TransitionConstraints
from sepset.errors import EvidenceError
from sepset.learning.base_estimator import SepsetEstimator
from sepset.models.fit_info import FitInfo
from sepset.models.markov import MarkovNetwork
from sepset.runtime.options import validate_non_negative
from sepset.utils.typing import Floats, Label

_FOLD_TOLERANCE = 1e-2  # the chains that skip weights are trained on need only approximate marginals


class SequenceCRF(SepsetEstimator):
    """A conditional random field (CRF) that labels each token of a sequence.

    `X` is a list of sequences of tokens. A token is a string, which `features` describe; a `TokenColumns`, with such a
    string and additional features; or explicit features, as a dict, a list of strings or a vector. Every token also has
    a bias feature. The fit maximizes the total log-likelihood minus `c1 * |w| + c2 * w**2` for each weight w.

    Parameters
    ----------
    c1 : float, default 0.0
        The strength of the L1 penalty.
    c2 : float, default 0.1
        The strength of the L2 penalty.
    max_iter : int, optional
        The maximum number of L-BFGS iterations. By default, that of `ss.fit`.
    features : list, optional
        The text features of string tokens, from `sepset.crf.features`, or functions of the word. By default,
        `features.defaults()`.
    skip_edges : bool or callable, default False
        Whether to connect the mentions of a word within a sequence. True connects capitalized words. A function maps a
        token to a hashable key, or to None, and tokens with equal keys are connected.
    scheme : {"auto", "IOB2", "IOB1", "BILOU"} or None, default "auto"
        The tag scheme that constrains the label sequences. "auto" detects it, and a named scheme converts `y` to it.
    all_possible_states : bool, default False
        Whether each attribute has a weight for every label, and not only for those that it occurs with.
    tol : float, default 1e-4
        The fit has converged when ten iterations improve the objective by less than this fraction.
    warm_start : bool, default False
        Whether to start from the weights of the previous fit.
    threads : int, optional
        The number of threads. By default, all cores. It does not affect the result.
    executor : executor, optional
        The executor that distributes training, as in `ss.fit`. It does not affect the result.

    Attributes
    ----------
    classes_ : list
        The sorted labels.
    scheme_ : str or None
        The tag scheme that all predicted label sequences satisfy.
    fit_info_ : FitInfo
        The convergence status and the objective trace of the fit.
    n_iter_ : int
        The number of iterations of the fit.

    Examples
    --------
    >>> from sepset.crf import SequenceCRF
    >>> crf = SequenceCRF().fit([["Ann", "left"], ["we", "saw", "Bo"]], [["B-PER", "O"], ["O", "O", "B-PER"]])
    >>> crf.predict([["Cy", "left"]])
    [['B-PER', 'O']]
    """

    classes_: list[Label]
    scheme_: str | None
    fit_info_: FitInfo

    def __init__(
        self,
        c1: float = 0.0,
        c2: float = 0.1,
        max_iter: int | None = None,
        features: Any = None,
        skip_edges: Any = False,
        *,
        scheme: str | None = "auto",
        all_possible_states: bool = False,
        tol: float = 1e-4,
        warm_start: bool = False,
        threads: int | None = None,
        executor: Any = None,
    ) -> None:
        self.c1 = c1
        self.c2 = c2
        self.max_iter = max_iter
        self.features = features
        self.skip_edges = skip_edges
        self.scheme = scheme
        self.all_possible_states = all_possible_states
        self.tol = tol
        self.warm_start = warm_start
        self.threads = threads
        self.executor = executor

    def fit(self, X: Any, y: Any) -> Self:
        """Fit the weights to labeled sequences.

        Parameters
        ----------
        X, y : list
            The sequences of tokens, and a list of labels for each. A label is a string, a bool or a finite number.

        Returns
        -------
        self
            The fitted estimator.

        Raises
        ------
        EvidenceError
            If `X` has no tokens or an invalid one, or the lengths in `y` differ from those in `X`.
        TooCostly
            If `y` has over 2,000 distinct labels.
        """
        batch = SequenceBatch(X)
        targets = batch.validate_aligned(y, "y")
        c1 = validate_non_negative("c1", self.c1)
        c2 = validate_non_negative("c2", self.c2)
        options = self._build_fit_options(threads=self.threads)
        if not batch.token_count:
            raise EvidenceError("X has no tokens to learn from.")
        labels, codes, scheme = encode_training_labels(targets, batch, self.scheme)
        constraints = TransitionConstraints.from_scheme(labels, scheme)
        reader = create_reader(batch, self.features)
        key_function = resolve_key_function(self.skip_edges)
        has_all_states = bool(self.all_possible_states)
        corpus = LabeledCorpus(reader.encode_tokens(batch), codes, batch.is_sentence_start)
        reader.is_training = False

        def train_fold_weights(fold_corpus: LabeledCorpus) -> ChainWeights:
            fold_options = self._build_fit_options(threads=self.threads, tolerance=_FOLD_TOLERANCE)
            fold_layout = ParameterLayout(fold_corpus, reader.attribute_count, len(labels), has_all_states)
            return train_chain_weights(fold_layout, constraints, None, c1, c2, fold_options)[0]

        skip_weights = np.zeros((len(labels), len(labels)))
        if key_function is not None:
            mentions = find_mentions(key_function, batch)
            skip_weights = train_skip_weights(corpus, batch.sequence_starts, mentions, constraints, train_fold_weights)
        layout = ParameterLayout(corpus, reader.attribute_count, len(labels), has_all_states)
        del corpus  # it is the largest object, and `layout` has all that training needs
        initial_weights = None
        if self.warm_start and hasattr(self, "classes_"):
            initial_weights = self._tagger.transfer_weights(reader, labels)
        weights, fit_info = train_chain_weights(layout, constraints, initial_weights, c1, c2, options)
        if not fit_info.converged:
            self._warn_nonconvergence(fit_info.iterations)
        tagger = Tagger(labels, reader, weights, constraints, key_function, skip_weights)
        return self._set_fitted_state(tagger, scheme, dataclasses.replace(fit_info, rows=len(batch)))

    def predict(self, X: Any, fixed: Any = None) -> Predictions:
        """Find the most probable labels of each sequence.

        Parameters
        ----------
        X : list
            The sequences of tokens.
        fixed : list, optional
            For each sequence, a label or None for each token. The result is conditional on those labels.

        Returns
        -------
        list
            A list of labels for each sequence.
            Its `info.exact` is False, with a `ConvergenceWarning`, if skip edges make exact inference too costly.

        Raises
        ------
        ImpossibleEvidence
            If no label sequence satisfies both the tag scheme and `fixed`.
        """
        if fixed is None and type(X) is list and len(X) == 1 and type(X[0]) is list and hasattr(self, "classes_"):
            sentence_labels = self._tagger.tag_short_sentence(X[0])
            if sentence_labels is not None:
                return RaggedPredictions([sentence_labels])
        batch = self._validate_sequences(X)
        labels, estimated_tokens = self._tagger.find_best_labels(batch, fixed, self.threads)
        result = batch.split_into_documents(labels.tolist())
        if estimated_tokens:
            mark_estimated(result, batch.find_sequences(estimated_tokens))
        return result

    def predict_marginals(self, X: Any, fixed: Any = None) -> Predictions:
        """Compute the probabilities of each token's labels, as dicts.

        Parameters
        ----------
        X : list
            The sequences of tokens.
        fixed : list, optional
            For each sequence, a label or None for each token. The result is conditional on those labels.

        Returns
        -------
        list
            For each sequence, a list with a dict from labels to probabilities for each token.
            Its `info.exact` is False, with a `ConvergenceWarning`, if skip edges make exact inference too costly.
        """
        batch = self._validate_sequences(X)
        probabilities, estimated_tokens = self._tagger.compute_marginals(batch, fixed, self.threads)
        # Each `zip` takes one token's probabilities from the shared iterator, so no list is built for each token.
        values = iter(probabilities.ravel().tolist())
        token_items = map(zip, repeat(self._tagger.labels, batch.token_count), repeat(values))
        result = Predictions(batch.split_by_sequence(list(map(dict, token_items))))
        if estimated_tokens:
            mark_estimated(result, batch.find_sequences(estimated_tokens))
        return result

    def predict_proba(self, X: Any, fixed: Any = None) -> Predictions:
        """Compute the probabilities of each token's labels, as arrays.

        Parameters
        ----------
        X : list
            The sequences of tokens.
        fixed : list, optional
            For each sequence, a label or None for each token. The result is conditional on those labels.

        Returns
        -------
        list
            For each sequence, an array of shape (tokens, classes), in the order of `classes_`.
            Its `info.exact` is False, with a `ConvergenceWarning`, if skip edges make exact inference too costly.
        """
        batch = self._validate_sequences(X)
        probabilities, estimated_tokens = self._tagger.compute_marginals(batch, fixed, self.threads)
        result = Predictions(batch.split_by_sequence(probabilities))  # type: ignore[arg-type]
        if estimated_tokens:
            mark_estimated(result, batch.find_sequences(estimated_tokens))
        return result

    def log_probability(self, X: Any, y: Any) -> LogProbabilities:
        """Compute the log probability of each sequence's labels.

        Parameters
        ----------
        X, y : list
            The sequences of tokens, and a list of labels for each.

        Returns
        -------
        ndarray of shape (sequences,)
            It is -inf where the labels violate a tag scheme that was detected, and not named in `scheme`.
            Its `info.exact` is False, with a `ConvergenceWarning`, if skip edges make exact inference too costly.
        """
        batch = self._validate_sequences(X)
        values, estimated_tokens = self._tagger.compute_log_probabilities(batch, self._convert_targets(batch, y))
        result = values.view(LogProbabilities)
        result.info = EXACT_INFO
        if estimated_tokens:
            mark_estimated(result, batch.find_sequences(estimated_tokens))
        return result

    def top(self, tokens: Any, count: int, fixed: Any = None) -> list[tuple[list[Label], float]]:
        """Find the most probable label sequences for one sequence of tokens.

        Parameters
        ----------
        tokens : list
            The sequence.
        count : int
            The maximum number of label sequences.
        fixed : list, optional
            A label or None for each token. The result is conditional on those labels.

        Returns
        -------
        list of (list, float)
            Each label sequence with its probability, the most probable first.

        Raises
        ------
        TooCostly
            If skip edges make exact inference too costly.
        """
        batch = self._validate_sequences([tokens])
        return self._tagger.find_top_paths(batch, count, None if fixed is None else [fixed])

    def score(self, X: Any, y: Any) -> float:
        """Compute the token accuracy of the predictions for `X`.

        Parameters
        ----------
        X, y : list
            The sequences of tokens, and the true labels of each. `y` is first converted to `scheme_`.

        Returns
        -------
        float
            The fraction of tokens whose labels are predicted correctly.
        """
        batch = self._validate_sequences(X)
        return compute_token_accuracy(self._convert_targets(batch, y).sequences, self.predict(batch.sequences))

    def condition(self, tokens: Any) -> MarkovNetwork:
        """Build the conditional distribution of one sequence's labels as a model.

        Parameters
        ----------
        tokens : list
            The sequence, which must not be empty.

        Returns
        -------
        MarkovNetwork
            A model with the variables 0, 1, ..., one for each token, whose states are `classes_`.
        """
        return self._tagger.build_model(self._validate_sequences([tokens]))

    @property
    def token_columns_(self) -> list[Any] | None:
        """The keys of the training `TokenColumns`, with that of the word first, or None for other tokens."""
        check_is_fitted(self, "classes_")
        reader = self._tagger.reader
        return list(reader.column_names) if isinstance(reader, TokenColumnsReader) else None

    @property
    def state_weights_(self) -> pd.DataFrame:
        """The nonzero state weights in descending order, with the columns feature, value, label and weight."""
        check_is_fitted(self, "classes_")
        weights = self._tagger.weights.state_weights
        descriptions = self._tagger.reader.describe_attributes()
        attribute_indices = np.arange(len(descriptions)).repeat(np.diff(weights.starts)).tolist()
        frame = pd.DataFrame([descriptions[index] for index in attribute_indices], columns=["feature", "value"])
        frame = frame.assign(label=np.array(self._tagger.labels, object)[weights.labels], weight=weights.values)
        return frame.sort_values("weight", ascending=False, kind="stable", ignore_index=True)

    @property
    def transition_weights_(self) -> pd.DataFrame:
        """The weight of the transition from each row's label to each column's, or -inf if the scheme forbids it."""
        check_is_fitted(self, "classes_")
        return self._to_label_frame(self._tagger.weights.transitions + self._tagger.constraints.transitions)

    @property
    def skip_weights_(self) -> pd.DataFrame:
        """The weight of each pair of labels at the ends of a skip edge. All are 0 without skip edges."""
        check_is_fitted(self, "classes_")
        return self._to_label_frame(self._tagger.skip_weights)

    def to_data(self) -> dict[str, Any]:
        """Serialize the fitted estimator to built-in types, as `ss.write` stores it.

        Returns
        -------
        dict
            The data from which `ss.from_data` rebuilds the estimator exactly.

        Raises
        ------
        Unsupported
            If `features` or `skip_edges` has a function, or a feature that no plugin registers.
        """
        check_is_fitted(self, "classes_")
        tagger_data = self._tagger.to_data()
        parameters = self._get_stored_parameters()
        return {
            "type": "SequenceCRF",
            "options": {name: text_features.REGISTRY.serialize_value(value) for name, value in parameters.items()},
            "scheme": self.scheme_,
            "fit_info": self.fit_info_.to_data(),
            "tagger": tagger_data,
        }

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> Self:
        """Rebuild a fitted estimator from its serialized form.

        Parameters
        ----------
        data : mapping
            The result of `to_data`.

        Returns
        -------
        SequenceCRF
            The fitted estimator.

        Raises
        ------
        ModelError
            If the stored weights are inconsistent, or no installed plugin defines a stored feature.
        """
        crf = cls(**{name: text_features.REGISTRY.deserialize_value(value) for name, value in data["options"].items()})
        tagger = Tagger.from_data(data["tagger"], data["scheme"])
        return crf._set_fitted_state(tagger, data["scheme"], FitInfo.from_data(data["fit_info"]))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        tags.input_tags.two_d_array = False
        return tags

    def _set_fitted_state(self, tagger: Tagger, scheme: str | None, fit_info: FitInfo) -> Self:
        self._tagger = tagger
        self.classes_ = list(tagger.labels)
        self.scheme_ = scheme
        self.fit_info_ = fit_info
        self.n_iter_ = fit_info.iterations
        return self

    def _to_label_frame(self, weights: Floats) -> pd.DataFrame:
        return pd.DataFrame(weights, self._tagger.labels, self._tagger.labels, copy=True)

    def _validate_sequences(self, X: Any) -> SequenceBatch:
        if not hasattr(self, "classes_"):  # scikit-learn's check takes as long as tagging a sentence
            check_is_fitted(self, "classes_")
        return SequenceBatch(X)

    def _convert_targets(self, batch: SequenceBatch, y: Any) -> SequenceBatch:
        """Validate `y` against `batch`, and convert it to `scheme_`."""
        targets = batch.validate_aligned(y, "y")
        if self.scheme_ is None or not batch.token_count:
            return targets
        is_explicit = self.scheme != "auto"
        return self._tagger.convert_to_scheme(targets, batch.is_sentence_start, self.scheme_, is_explicit)
