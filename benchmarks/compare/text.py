"""Comparisons of sequence CRFs with python-crfsuite."""

import copy
import math
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from itertools import batched, chain
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import corpora
from benchmarks.compare.harness import ReportJob
from benchmarks.compare.resources import get_peak_bytes, run_in_new_process
from benchmarks.compare.timing import measure_call, print_header, print_row

_L1_PENALTY = 0.1
_L2_PENALTY = 0.1
_LATENCY_TOKEN_COUNT = 6000

type TagFunction = Callable[[Any], Any]


class TrainingResult(NamedTuple):
    """The cost and the quality of one training run, and the throughput of the trained tagger."""

    seconds: float
    added_megabytes: float
    loss: float
    entity_f1: float
    tokens_per_second: float


_RESULT_FORMATS = TrainingResult(".2f", ".0f", ",.1f", ".2f", ",.0f")


def _train_crfsuite(X: Any, y: Any, iteration_count: int | None) -> tuple[TagFunction, float]:
    """Return a function that tags sentences, and the final loss."""
    import pycrfsuite

    trainer = pycrfsuite.Trainer(verbose=False)
    for tokens, labels in zip(X, y, strict=True):
        trainer.append(tokens, labels)
    trainer.set_params({"c1": _L1_PENALTY, "c2": _L2_PENALTY, "feature.possible_transitions": True})
    if iteration_count:
        trainer.set_params({"max_iterations": iteration_count})
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "model"
        trainer.train(str(path))
        model_bytes = path.read_bytes()
    tagger = pycrfsuite.Tagger()
    tagger.open_inmemory(model_bytes)

    def tag_sentences(sentences: Any, _: bytes = model_bytes) -> Any:  # the tagger does not keep the bytes alive
        return [tagger.tag(tokens) for tokens in sentences]

    return tag_sentences, trainer.logparser.last_iteration["loss"]


def _train_sepset(X: Any, y: Any, iteration_count: int | None) -> tuple[TagFunction, float]:
    """Return a function that tags sentences, and the final loss."""
    from sepset.crf import SequenceCRF

    options = {"tol": 1e-15} if iteration_count else {}
    with warnings.catch_warnings(action="ignore"):
        crf = SequenceCRF(_L1_PENALTY, _L2_PENALTY, iteration_count, **options).fit(X, y)
    return crf.predict, -crf.fit_info_.objectives[-1]


def _measure_training(train_tagger: Callable[..., Any], name: str, iteration_count: int | None) -> TrainingResult:
    from sepset.crf import entity_f1

    split = corpora.split_corpus(name)[0]
    X = list(map(corpora.extract_tutorial_features, split.X))
    test_X = list(map(corpora.extract_tutorial_features, split.test_X))
    tag_sentences, _ = train_tagger(X[:20], split.y[:20], 2)  # loads the kernels
    tag_sentences(test_X[:2])
    initial_bytes = get_peak_bytes()
    seconds, (tag_sentences, loss) = measure_call(partial(train_tagger, X, split.y, iteration_count))
    added_megabytes = (get_peak_bytes() - initial_bytes) / 1e6
    tagging_seconds, predictions = measure_call(partial(tag_sentences, test_X), 5)
    tokens_per_second = sum(map(len, test_X)) / tagging_seconds
    return TrainingResult(seconds, added_megabytes, loss, 100 * entity_f1(split.test_y, predictions), tokens_per_second)


def report_training(names: tuple[str, ...], iteration_counts: tuple[int | None, ...]) -> None:
    print_header("corpus", "iterations", "seconds", "ratio", "MB", "loss", "F1", "tokens/s", "ratio")
    for name in names:
        for iteration_count in iteration_counts:
            sepset_result = run_in_new_process(_measure_training, _train_sepset, name, iteration_count)
            peer_result = run_in_new_process(_measure_training, _train_crfsuite, name, iteration_count)
            seconds_cell, *other_cells = (
                f"{sepset_value:{format_spec}}, {peer_value:{format_spec}}"
                for sepset_value, peer_value, format_spec in zip(
                    sepset_result, peer_result, _RESULT_FORMATS, strict=True
                )
            )
            training_ratio = f"{peer_result.seconds / sepset_result.seconds:.1f}"
            tagging_ratio = f"{sepset_result.tokens_per_second / peer_result.tokens_per_second:.1f}"
            print_row(name, iteration_count or "all", seconds_cell, training_ratio, *other_cells, tagging_ratio)


def _tag_raw_tokens(tag_sentences: TagFunction, extract_features: Callable[[Any], Any], sentences: Any) -> Any:
    return tag_sentences(map(extract_features, sentences))


def report_raw_tagging() -> None:
    from sepset.crf import SequenceCRF

    print_header("corpus", "Sepset (tokens/s)", "CRFsuite", "ratio")
    for name in (*corpora.PUBLISHED_CORPORA, "generated-20000"):
        split = corpora.split_corpus(name)[0]
        test_X = corpora.split_corpus("generated")[0].test_X if name.startswith("generated") else split.test_X
        crf = SequenceCRF().fit(split.X, split.y)
        tag_sentences, _ = _train_crfsuite(map(corpora.extract_default_features, split.X), split.y, 20)
        sepset_seconds, _ = measure_call(partial(crf.predict, test_X), 5)
        peer_seconds, _ = measure_call(
            partial(_tag_raw_tokens, tag_sentences, corpora.extract_default_features, test_X), 2
        )
        token_count = sum(map(len, test_X))
        rates = [f"{token_count / seconds:,.0f}" for seconds in (sepset_seconds, peer_seconds)]
        print_row(name, *rates, f"{peer_seconds / sepset_seconds:.1f}")


def _extract_numeric_features(words: list[str]) -> list[dict[str, Any]]:
    """Return the tutorial's features, and ten numbers for each word."""
    tokens = corpora.extract_tutorial_features(words)
    for word, token in zip(words, tokens, strict=True):
        token |= {f"v{index}": math.sin(index + len(word)) for index in range(10)}
    return tokens


def _measure_latency(tag_sentences: TagFunction, sentences: list[Any]) -> float:
    """Return the mean seconds of a call for each of `sentences`, after the first has prepared the tagger."""
    tag_sentences(sentences[:1])
    seconds, _ = measure_call(lambda: [tag_sentences([tokens]) for tokens in sentences[1:]])
    return seconds / (len(sentences) - 1)


def report_call_latency() -> None:
    from sepset.crf import SequenceCRF

    split = corpora.split_corpus("wikigold")[3]
    converters = {
        "dicts": corpora.extract_tutorial_features,
        "dicts with ten numbers": _extract_numeric_features,
        "raw tokens": list,
    }
    print_header("tokens", "5 tokens", "20 tokens", "60 tokens", "ratio for all")
    for name, convert_sentence in converters.items():
        X = list(map(convert_sentence, split.X))
        test_X = list(map(convert_sentence, split.test_X))
        with warnings.catch_warnings(action="ignore"):
            crf = SequenceCRF(_L1_PENALTY, _L2_PENALTY, 10).fit(X, split.y)
        if name == "raw tokens":
            tag_features, _ = _train_crfsuite(map(corpora.extract_default_features, X), split.y, 10)
            tag_with_peer = partial(_tag_raw_tokens, tag_features, corpora.extract_default_features)
        else:
            tag_with_peer, _ = _train_crfsuite(X, split.y, 10)
        tokens = list(chain.from_iterable(test_X))[:_LATENCY_TOKEN_COUNT]
        row_cells = []
        for length in (5, 20, 60):
            sentences = list(map(list, batched(tokens, length, strict=True)))
            # Each copy of the tagger starts with an empty cache of words.
            sepset_latency = min(_measure_latency(copy.deepcopy(crf).predict, sentences) for _ in range(3))
            peer_latency = min(_measure_latency(tag_with_peer, sentences) for _ in range(3))
            row_cells.append(f"{1e6 * sepset_latency:,.0f}, {1e6 * peer_latency:,.0f}")
        tag_functions = (crf.predict, tag_with_peer)
        sepset_seconds, peer_seconds = (measure_call(partial(function, test_X), 5)[0] for function in tag_functions)
        print_row(name, *row_cells, f"{peer_seconds / sepset_seconds:.1f}")


def report_accuracy() -> None:
    from sepset.crf import SequenceCRF, entity_f1

    def train_tutorial_tagger(X: Any, y: Any) -> TagFunction:
        tag_sentences, _ = _train_crfsuite(map(corpora.extract_tutorial_features, X), y, 100)
        return partial(_tag_raw_tokens, tag_sentences, corpora.extract_tutorial_features)

    # Each training function, and whether it takes documents.
    trainers = {
        "CRFsuite, tutorial": (train_tutorial_tagger, False),
        "linear chain": (lambda X, y: SequenceCRF().fit(X, y).predict, True),
        "skip chain": (lambda X, y: SequenceCRF(skip_edges=True).fit(X, y).predict, True),
    }
    SequenceCRF(skip_edges=True).fit([["A", "A"]] * 3, [["x", "y"]] * 3)  # loads the kernels
    print_header("corpus", *trainers)
    for name in corpora.PUBLISHED_CORPORA:
        row_cells = []
        for title, (train_tagger, takes_documents) in trainers.items():
            if name == "wnut17" and title == "skip chain":
                continue  # tweets do not form documents
            splits = corpora.split_corpus(name, takes_documents)
            total_seconds = 0.0
            true_labels = []
            predictions = []
            for split in splits:
                seconds, tag_sentences = measure_call(partial(train_tagger, split.X, split.y))
                total_seconds += seconds
                true_labels += split.test_y
                predictions += tag_sentences(split.test_X)
            row_cells.append(f"{100 * entity_f1(true_labels, predictions):.1f} ({total_seconds / len(splits):.2f})")
        print_row(name, *row_cells)


BENCHMARKS = {
    "crf_training": ReportJob(
        "Training on the tutorial's features with c1 = c2 = 0.1, and tagging from those: Sepset, and then CRFsuite",
        partial(report_training, corpora.PUBLISHED_CORPORA, (100, None)),
    ),
    "crf_large": ReportJob(
        "Training on a million generated tokens with 40 labels, for 100 iterations",
        partial(report_training, ("generated",), (100,)),
    ),
    "crf_large_converged": ReportJob(
        "Training on a million generated tokens until both converge, which takes CRFsuite very long",
        partial(report_training, ("generated",), (None,)),
    ),
    "crf_raw": ReportJob(
        "Tagging raw tokens with the default features, which CRFsuite gets from equivalent Python code",
        report_raw_tagging,
    ),
    "crf_calls": ReportJob(
        "Microseconds to tag one sentence, and the ratio for many: Sepset, and then CRFsuite", report_call_latency
    ),
    "crf_accuracy": ReportJob(
        "Entity F1 from raw tokens with default options, and the seconds to fit", report_accuracy
    ),
}
