"""The wait for interpretation and compilation at the first use of each feature, on a small input and on a large one."""

from functools import partial

from benchmarks.compare.harness import ReportJob
from benchmarks.compare.resources import measure_script
from benchmarks.compare.timing import print_header, print_row

_SIZES = {
    "small": "variable_count, side_length, row_count, image_length, sentence_count = 8, 20, 300, 40, 9",
    "large": "variable_count, side_length, row_count, image_length, sentence_count = 5000, 100, 100_000, 400, 10_000",
}
_SETUP_SCRIPT = """
import warnings, numpy as np, sepset as ss
warnings.simplefilter("ignore")
rng = np.random.default_rng(0)
def generate_network():
    if variable_count == 8:
        return ss.examples.asia()
    names = ["xray", *(f"x{index}" for index in range(1, variable_count))]
    conditionals = []
    for index, name in enumerate(names):
        parents = names[max(index - 2, 0) : index]
        probabilities = rng.dirichlet([1, 1], (2,) * len(parents))
        conditionals.append(ss.CPT(name, ["yes", "no"], probabilities, parents=parents))
    return ss.BayesianNetwork(conditionals)
def generate_gaussians():
    children = [ss.Gaussian(i, parents=[i - 1], weights=[0.5], sd=1) for i in range(1, variable_count)]
    return ss.BayesianNetwork([ss.Gaussian(0, sd=1), *children])
def generate_grid():
    edge_count = 2 * side_length * (side_length - 1)
    return ss.PairwiseMRF.grid(rng.normal(size=(side_length, side_length, 3)), rng.normal(size=(edge_count, 3, 3)))
def generate_frame(missing_fraction=0):
    import pandas as pd
    frame = pd.DataFrame(rng.integers(2, size=(row_count, 5)), columns=list("abcde"))
    return frame.mask(rng.random((row_count, 5)) < missing_fraction)
def infer_approximately():
    return ss.infer(generate_grid(), approximate=True, samples=200, seed=0)
image = rng.random((image_length, image_length))
spectra = image[:2, :40] + 0.1
edges = list(zip("abcd", "bcde"))
words = [["Ada", "met", "Ada"]] * sentence_count
tags = [["B-X", "O", "B-X"]] * sentence_count
"""
_FEATURE_SCRIPTS = {
    "marginals": "ss.infer(generate_network()).marginals({'xray': 'yes'})",
    "a frame": "ss.infer(ss.fit(edges, generate_frame())).predict(generate_frame(0.2), 'a')",
    "mpe and top": "ss.infer(generate_network()).top(3)",
    "sample": "ss.infer(generate_network()).sample(9, {'xray': 'yes'})",
    "Gaussians": "ss.infer(generate_gaussians()).marginals()",
    "gibbs": "ss.infer(generate_network(), 'gibbs', iterations=200).marginals()",
    "loopy-bp": "ss.infer(generate_grid(), 'loopy-bp', iterations=9).marginals()",
    "approximate marginals": "infer_approximately().marginals()",
    "approximate log Z": "infer_approximately().log_partition()",
    "approximate MPE": "infer_approximately().mpe()",
    "approximate marginal MAP": "infer_approximately().marginal_map(range(9))",
    "EM": "ss.fit(edges, generate_frame(0.2))",
    "Gaussian EM": "ss.fit(edges, generate_frame(0.2) + rng.random((row_count, 5)))",
    "an undirected fit": "import networkx; ss.fit(networkx.Graph(edges), generate_frame(0.2))",
    "learn_structure": "ss.learn_structure(generate_frame(0.2))",
    "a classifier": (
        "from sepset.classify import *; "
        "TreeAugmented().fit(generate_frame(0.2), generate_frame()['a']).predict(generate_frame(0.2))"
    ),
    "a tagger": "from sepset.crf import *; SequenceCRF().fit(words, tags).predict(words)",
    "skip edges": "from sepset.crf import *; SequenceCRF(skip_edges=True).fit(words, tags).predict(words)",
    "PixelCRF": "from sepset.crf import *; PixelCRF(max_iter=2).fit([image], [image > 0.5]).predict([image])",
    "denoise": "from sepset.vision import *; denoise(image), denoise(image > 0.5)",
    "stereo": "from sepset.vision import *; stereo(image, np.roll(image, -2, 1), 4)",
    "unmix": "from sepset.vision import *; unmix(rng.dirichlet([1, 1], (side_length // 5,) * 2) @ spectra, spectra)",
}


def build_script(feature: str, size: str) -> str:
    return _SIZES[size] + _SETUP_SCRIPT + _FEATURE_SCRIPTS[feature]


def report_first_use(size: str) -> None:
    print_header("feature", "empty cache (s)", "all kernels cached (s)", "wait (s)")
    for index, feature in enumerate(_FEATURE_SCRIPTS):
        name = f"{size}_feature_{index}"
        time_feature = partial(measure_script, name, build_script(feature, size), cache_name=f"{name}-cache")
        cold_seconds = time_feature()
        time_feature(always_compile=True)  # caches the kernels that were interpreted
        warm_seconds = time_feature(always_compile=True)
        print_row(feature, f"{cold_seconds:.1f}", f"{warm_seconds:.1f}", f"{cold_seconds - warm_seconds:.1f}")


BENCHMARKS = {
    "first_use": ReportJob("The first use of each feature, on a small input", partial(report_first_use, "small")),
    "first_large_use": ReportJob("The first use of each feature, on a large input", partial(report_first_use, "large")),
}
