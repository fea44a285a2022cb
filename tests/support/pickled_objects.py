"""An instance of every public model and estimator, and the numbers that its pickle must reproduce.

`tests/stored/public-objects-1.pickle` holds these objects as commit 9c57b96 built and pickled them, and
`public-objects-1.json` holds what `compute_outputs` returned there. Users' functions are represented by functions of
the standard library, which any process can import.
"""

import operator

import numpy as np
import pandas as pd

import sepset as ss
from sepset.classify import Logistic, NaiveBayes, TreeAugmented
from sepset.crf import PixelCRF, SequenceCRF, features
from sepset.vision import MixingModel

FRAME = pd.DataFrame(
    {
        "A": [*"xxyyxyxy"],
        "B": [0, 0, 1, 1, None, 0, 0, 1],
        "X": [0.5, 1.5, 2.25, 3.0, 0.25, 2.5, 1.0, 4.5],
        "constant": [1.5] * 8,
    }
)
CLASSES = pd.Series([3, 3, 7, 7, 3, 7, 7, 3], name="outcome")
SENTENCES = [["Ada", "met", "Ada", "Byron"], ["they", "met", "ada"]] * 2
TAGS = [["B-X", "O", "B-X", "I-X"], ["O", "O", "B-X"]] * 2
TOKEN_DICTS = [[{"word": word, "length": len(word) / 2} for word in sentence] for sentence in SENTENCES]
PIXEL_LABELS = np.arange(12 * 12).reshape(12, 12) % 12 // 6
IMAGE = PIXEL_LABELS + np.sin(np.arange(12 * 12).reshape(12, 12) ** 2) * 0.6


def build_models():
    prior = ss.CPT("A", ["x", "y"], [0.3, 0.7])
    coin = ss.CPT("C", [0, 1], [0.4, 0.6])
    transition = ss.CPT("T", [0, 1], {0: [0.9, 0.1], 1: [0.3, 0.7]}, ["T[t-1]"])
    conditionals = [
        prior,
        coin,
        ss.NoisyOr("O", [0, 1], ["A"], [{"y": 0.8}], 0.2),
        ss.NoisyMax("M", ["high", "mid", "low"], ["C"], [{1: [0.1, 0.2, 0.7]}], highest_first=True),
        ss.Deterministic("D", [0, 1], operator.xor, ["O", "C"]),
    ]
    gaussians = [
        ss.Gaussian("X", ["A"], intercept={"x": 0.1, "y": -2.0}, sd=[1, 3]),
        ss.Gaussian("Y", ["X", "C"], weights={"X": [0.5, 2.0]}),
    ]
    factors = [ss.Factor(["A", "B"], [[1, 2], [3, 4]]), ss.Factor.from_energy(["B", "C"], [[5000, 1], [np.inf, 2]])]
    model_features = [
        ss.Feature(["B", "C"], operator.or_, 0.3, "either"),
        ss.Feature(["B"], [0.1, 0.7], name=1),
        ss.Feature.equality(["B", "C"], -1),
        ss.Feature.indicator(["A", "C"], ["y", 0], 2.0),
    ]
    states = {"A": ["x", "y"], "B": [0, 1], "C": [0, 1]}
    uniform_field = ss.MarkovNetwork([ss.Factor(["A", "B"], np.ones((2, 2)))], {"A": ["x", "y"]})
    return {
        "network": ss.BayesianNetwork(conditionals),
        "intervened-network": ss.BayesianNetwork(conditionals).do({"O": 1}),
        "hybrid-network": ss.BayesianNetwork([prior, coin, *gaussians]),
        "plate-network": ss.BayesianNetwork([ss.Plate("t", 3, [transition], first=[ss.CPT("T", [0, 1], [0.2, 0.8])])]),
        "markov": ss.MarkovNetwork(factors),
        "log-linear": ss.LogLinear(model_features, states),
        "chain-graph": ss.ChainGraph([prior, ss.Component(["B", "C"], factors)]),
        "pairwise": ss.PairwiseMRF([[0, 1], [2, 0.1], [0, np.inf]], [[0, 2]], [[[0, 1], [3, 0]]], [0.7]),
        "grid": ss.PairwiseMRF.grid(np.arange(12).reshape(2, 3, 2) % 5, 1 - np.eye(2), 0.5),
        "fitted-network": ss.fit([("A", "B"), ("A", "X")], FRAME),
        "fitted-markov": ss.fit(uniform_field, FRAME),
    }


def build_estimators():
    text_features = [features.Window(features.Word(), [-1, 0]), features.NameList("people", ["Ada Byron"]), len]
    estimators = {
        "naive-bayes": NaiveBayes(0.5, states={"A": ["y", "x", "z"]}).fit(FRAME, CLASSES),
        "naive-bayes-with-model": NaiveBayes().fit(FRAME, CLASSES.astype(str)),
        "naive-bayes-without-model": NaiveBayes().fit(FRAME, CLASSES.astype(str)),
        "tree-augmented": TreeAugmented().fit(FRAME, CLASSES),
        "logistic": Logistic(l1=0.1, continuous=["B"]).fit(FRAME, CLASSES),
        "tagger": SequenceCRF(skip_edges=True).fit(SENTENCES, TAGS),
        "tagger-with-functions": SequenceCRF(features=text_features, skip_edges=str.lower).fit(SENTENCES, TAGS),
        "tagger-of-dicts": SequenceCRF(c1=0.1).fit(TOKEN_DICTS, TAGS),
        "pixel-crf": PixelCRF(sweeps=3).fit([IMAGE], [PIXEL_LABELS]),
    }
    assert estimators["naive-bayes-with-model"].model_.variables
    assert estimators["logistic"].model_.variables
    return estimators


def build_other_objects():
    student = ss.examples.student()
    inference = ss.infer(student)
    plate_network = build_models()["plate-network"]
    return {
        "conditionals": [
            ss.CPT("A", [0, 1], [0.3, 0.7]),
            ss.Deterministic("B", [False, True], operator.not_, ["A"]),
            plate_network.conditionals["T[1]"],
            plate_network.conditionals["T[0]"],
        ],
        "function-feature": ss.Feature(["A", "B"], operator.and_, 1.5),
        "structure": ss.Structure([("A", "B")], [("B", "C")], ["D"]),
        "mixing-model": MixingModel(np.array([[0.1, 0.5, 0.9], [0.7, 0.2, 0.3]]), noise=0.01, patch=2),
        "unfitted-tagger": SequenceCRF(c2=0.5, features=[features.Word(), len]),
        "unfitted-classifier": Logistic(2.0, states={"A": ("x", "y")}),
        "inference": inference,
        "marginals": inference.marginals({"G": ss.OneOf(["g1", "g2"])}),
        "distribution": inference.marginals()["I"],
        "ranking": inference.top(2),
        "evidence": {"G": ss.OneOf(["g1", "g2"]), "S": ss.Likelihood({"s0": 0.2, "s1": 0.9})},
    }


def build_objects():
    return build_models() | build_estimators() | build_other_objects()


def compute_outputs(name, value):
    """Return a flat list of the probabilities or parameters that identify the object `name` of `build_objects`."""
    if name == "conditionals":
        value = ss.BayesianNetwork(value)
    if name == "function-feature":
        value = ss.LogLinear([value], {"A": [0, 1], "B": [0, 1]})
    if isinstance(value, ss.Model):
        marginals = ss.infer(value).marginals()
        moments = [[marginals[variable].mean, marginals[variable].sd] for variable in value.continuous]
        fit_history = [] if value.fit_info is None else value.fit_info.log_likelihoods
        return np.concatenate([marginals.flat, *moments, fit_history]).tolist()
    if name == "unfitted-tagger":
        return [value.c2, value.features[1]("four"), len(value.features)]
    if name == "unfitted-classifier":
        return [value.l2, len(value.states["A"])]
    if isinstance(value, SequenceCRF):
        sequences = TOKEN_DICTS if name == "tagger-of-dicts" else SENTENCES
        return np.concatenate(value.predict_proba(sequences), axis=None).tolist()
    if isinstance(value, PixelCRF):
        return value.predict_proba([IMAGE])[0][:2].ravel().tolist()
    if hasattr(value, "predict_proba") and name != "inference":
        return value.predict_proba(FRAME).ravel().tolist()
    if name == "structure":
        positions = {variable: index for index, variable in enumerate(value.variables)}
        return [positions[variable] for edge in sorted(value.graph.edges) for variable in edge]
    if name == "mixing-model":
        return [*value.spectra.ravel().tolist(), value.noise, *np.ravel(value.patch).tolist()]
    if name == "inference":
        return value.marginals().flat.tolist()
    if name == "marginals":
        return value["I"].values.tolist()
    if name == "distribution":
        return [value["i0"], value["i1"]]
    if name == "ranking":
        return [number for assignment in value for number in (assignment.log_score, *assignment.to_array().tolist())]
    return ss.infer(ss.examples.student()).marginals(value).flat.tolist()
