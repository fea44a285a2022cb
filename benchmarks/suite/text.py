"""Benchmarks of sequence CRFs and of reading CoNLL files."""

from benchmarks import corpora
from benchmarks.suite import ShortBenchmark
from benchmarks.temporary_files import get_temporary_path


class Tagging(ShortBenchmark):
    """Generated text of 20,000 tokens with 40 labels."""

    def setup(self) -> None:
        from sepset.crf import SequenceCRF

        self.split = corpora.generate_corpus(20_000)
        self.crf = SequenceCRF(0.1, 0.1, max_iter=20)
        self.features = list(map(corpora.extract_tutorial_features, self.split.X))
        self.fitted_crf = SequenceCRF(max_iter=5).fit(self.split.X, self.split.y)

    def time_fit_on_features(self) -> None:
        self.crf.fit(self.features, self.split.y)

    def peakmem_fit_on_features(self) -> None:
        self.time_fit_on_features()

    def time_fit_on_tokens(self) -> None:
        self.crf.fit(self.split.X, self.split.y)

    def time_tag(self) -> None:
        self.fitted_crf.predict(self.split.X)

    def time_marginals(self) -> None:
        self.fitted_crf.predict_proba(self.split.X)


class DocumentTagging(ShortBenchmark):
    """Generated text of 5,000 tokens, with ten sentences in a document."""

    def setup(self) -> None:
        from sepset import crf

        split = corpora.generate_corpus(5000)
        self.crf = crf
        self.path = get_temporary_path("text.conll")
        lines = []
        for index, (words, tags) in enumerate(zip(split.X, split.y, strict=True)):
            if index % 10 == 0:
                lines += ["-DOCSTART- O", ""]
            lines += [f"{word.title()} {tag}" for word, tag in zip(words, tags, strict=True)]
            lines.append("")
        self.path.write_text("".join(f"{line}\n" for line in lines))
        self.X, self.y = crf.read_conll(self.path, documents=True)

    def time_read_conll(self) -> None:
        self.crf.read_conll(self.path)

    def time_skip_edges(self) -> None:
        self.crf.SequenceCRF(skip_edges=True, max_iter=5).fit(self.X, self.y).predict(self.X[:2])
