"""Benchmarks of the classifiers, on 5,000 rows with missing values."""

from benchmarks import workloads
from benchmarks.suite import NETWORKS, ShortBenchmark


class Classifiers(ShortBenchmark):
    params = ("NaiveBayes", "TreeAugmented", "Logistic")
    param_names = ("classifier_name",)

    def setup(self, classifier_name: str) -> None:
        from sepset import classify

        model = workloads.load_network(NETWORKS[0])
        self.X = workloads.sample_cases(model, 5000, missing_fraction=0.1).dropna(subset=model.variables[-1])
        self.y = self.X.pop(model.variables[-1])
        self.classifier = getattr(classify, classifier_name)().fit(self.X, self.y)

    def time_fit(self, _: str) -> None:
        self.classifier.fit(self.X, self.y)

    def time_predict_proba(self, _: str) -> None:
        self.classifier.predict_proba(self.X)
