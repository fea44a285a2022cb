"""scikit-learn classifiers for categorical and numeric columns with missing values.

Each fitted classifier exposes its graphical model as `model_`.
"""

from sepset.classify.generative import NaiveBayes, TreeAugmented
from sepset.classify.logistic import Logistic

__all__ = ["Logistic", "NaiveBayes", "TreeAugmented"]
