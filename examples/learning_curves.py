"""Plot the test error of generative and discriminative classifiers against the number of training rows.

Usage: python examples/learning_curves.py [CASES.csv]

The class is the file's last column. The default data are the UCI handwritten digits, quantized to three gray levels.
"""

import sys

import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.model_selection import ShuffleSplit, learning_curve

import sepset as ss
from sepset.classify import Logistic, NaiveBayes, TreeAugmented

CLASSIFIERS = {
    "naive Bayes (generative)": NaiveBayes(prior=0.1),
    "tree-augmented (generative)": TreeAugmented(prior=0.1),
    "logistic (discriminative)": Logistic(),
}


def load_cases(path=None):
    """Return the features and the classes from a CSV file, or by default those of the digits."""
    if path is None:
        pixels, digits = load_digits(return_X_y=True, as_frame=True)
        return (pixels // 6).astype(int).astype("category"), digits
    cases = ss.read_cases(path)
    return cases.iloc[:, :-1], cases.iloc[:, -1]


def plot_learning_curves(X, y, point_count=7, split_count=10):
    """Return a figure with each classifier's error at `point_count` sizes, averaged over `split_count` splits."""
    figure = Figure(figsize=(6, 4), layout="constrained")
    ax = figure.subplots()
    splitter = ShuffleSplit(split_count, test_size=0.25, random_state=0)
    train_sizes = np.geomspace(20, 0.74 * len(X), point_count).astype(int)
    for name, classifier in CLASSIFIERS.items():
        row_counts, _, accuracies = learning_curve(
            classifier, X, y, train_sizes=train_sizes, cv=splitter, error_score="raise"
        )
        ax.plot(row_counts, 100 * (1 - accuracies.mean(axis=1)), marker="o", label=name)
    ax.set(xscale="log", xlabel="training rows", ylabel="errors on other rows (%)", ylim=(0, None))
    ax.set_xticks(row_counts, row_counts)
    ax.minorticks_off()
    ax.legend()
    return figure


if __name__ == "__main__":
    X, y = load_cases(sys.argv[1] if len(sys.argv) > 1 else None)
    plot_learning_curves(X, y).savefig("learning_curves.png")
    print("Saved learning_curves.png")
