"""The selection of registered learners, their options, and the validation of their results."""

import math
import pickle

import numpy as np
import pytest
from click.testing import CliRunner

import sepset as ss
from sepset import toolkit
from sepset.cli import main
from sepset.plugin import Declined, FitInfo, FitSettings, Options, TrainingData, hookimpl
from sepset.testing import plugged_in
from tests.support.models import sample_frame

STUDENT = ss.examples.student()

pytestmark = pytest.mark.once


@pytest.fixture(scope="module")
def frame():
    return sample_frame(STUDENT, 100, 0.1)


class CopyingLearner:
    """Returns a copy of a Bayesian network, and records its arguments."""

    name = "copy"
    options = ("shrinkage", "fixed")

    def __init__(self, **attributes):
        vars(self).update(attributes)

    def assess(self, model, data, settings):
        return None if isinstance(model, ss.BayesianNetwork) else Declined("it needs arrows")

    def fit(self, model, data, settings):
        self.data = data
        self.settings = settings
        return copy_network(model), FitInfo("copying", True, np.array([-2.0, -1.0]))


def copy_network(model):
    return ss.BayesianNetwork(model.declarations)


def register_learner(learner):
    @hookimpl
    def sepset_learners():
        return [learner]

    return plugged_in(sepset_learners)


def test_named_learner_receives_rows_and_options(frame):
    learner = CopyingLearner()
    with register_learner(learner):
        model = ss.fit(STUDENT, frame, 3, weights=np.arange(100), method="copy", shrinkage=0.5, fixed=["G"])
    assert learner.settings.options.get("shrinkage") == 0.5
    assert (learner.settings.prior, learner.settings.fixed) == (3, (2,))
    np.testing.assert_array_equal(learner.data.codes[2], frame["G"].cat.codes[1:])
    np.testing.assert_array_equal(learner.data.weights, np.arange(1, 100))
    assert model.fit_info == FitInfo("copying", True, (-2.0, -1.0), (-2.0, -1.0), (-1.0,), rows=4950)
    assert pickle.loads(pickle.dumps(model)).fit_info == model.fit_info
    assert STUDENT.fit_info is None


def test_installed_learner_does_not_change_default_results(frame):
    expected = ss.fit(STUDENT, frame).fit_info
    with register_learner(CopyingLearner(name="a", automatic=True)):
        assert ss.fit(STUDENT, frame).fit_info == expected
    assert ss.fit(STUDENT, frame, method="em").fit_info == expected
    assert ss.fit(STUDENT, frame, method="likelihood").fit_info == expected


def test_only_automatic_learner_takes_over_a_costly_fit(frame):
    with register_learner(CopyingLearner()), pytest.raises(ss.TooCostly):
        ss.fit(STUDENT, frame, memory_limit=1)
    with register_learner(CopyingLearner(automatic=True)):
        assert ss.fit(STUDENT, frame, memory_limit=1).fit_info.method == "copying"


def test_selection_error_gives_every_reason(frame):
    with register_learner(CopyingLearner()), pytest.raises(ss.InvalidArgument) as error:
        ss.fit(STUDENT, frame, shrinkage=1)
    for name in ("em", "likelihood", "pseudo-likelihood"):
        assert f"\n  {name}: it does not take shrinkage=" in str(error.value)
    assert "copy: it runs only with method='copy'" in str(error.value)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"method": "cpy"}, "but got 'cpy'. Did you mean 'copy'"),
        ({"method": "copy", "shrinkag": 1}, "option 'shrinkag'. Did you mean 'shrinkage'"),
        ({"restart": 1}, "Did you mean 'restarts'"),
        ({"method": "copy", "given": ["D"]}, "does not take given="),
        ({"method": "copy", "backend": "gibbs"}, "does not take backend="),
        ({"method": "em", "shrinkage": 1}, "does not take shrinkage="),
        ({"method": "pseudo-likelihood"}, "requires an undirected model"),
        ({"l1": 1}, "l1 and l2 are for undirected models"),
        ({"backend": "gibs"}, "There is no backend 'gibs'"),
        ({"backend": "gibbs", "samples": 5}, "backend_options={'samples': 5}"),
        ({"backend": "gibbs", "backend_options": {"damping": 0.5}}, "takes the option 'damping'"),
        ({"backend": "loopy-bp", "backend_options": {"damping": 2}}, "damping must be in"),
        ({"backend": "gibbs", "backend_options": 5}, "must be a dict"),
        ({"backend_options": {"samples": 5}}, "needs backend="),
    ],
)
def test_fit_rejects_invalid_arguments(frame, arguments, message):
    with register_learner(CopyingLearner()), pytest.raises(ss.InvalidArgument, match=message):
        ss.fit(STUDENT, frame, **arguments)


def test_learner_receives_only_models_that_it_accepts(frame):
    with register_learner(CopyingLearner()):
        with pytest.raises(ss.InvalidArgument, match="method='copy' cannot be used, because it needs arrows"):
            ss.fit(STUDENT.to_markov(), frame, method="copy")
        with pytest.raises(ss.InvalidArgument, match="needs discrete variables"):
            ss.fit([("D", "x")], frame.assign(x=np.linspace(0, 1, 100)), method="copy")


@pytest.mark.parametrize(
    ("build_result", "message"),
    [
        (copy_network, "must return a tuple"),
        (lambda model: (copy_network(model), {}), "must return a Model and a FitInfo"),
        (lambda model: (model, FitInfo("x", True, [0])), "the model that it received"),
        (lambda model: (ss.BayesianNetwork(model.declarations[:2]), FitInfo("x", True, [0])), "variables or labels"),
        (lambda model: (copy_network(model), FitInfo("x", True, [math.nan])), "include NaN"),
        (lambda model: (copy_network(model), FitInfo("x", True, -1.0)), "sequence of numbers"),
        (lambda model: (copy_network(model), FitInfo("x", True, [])), "are empty"),
        (lambda model: (copy_network(model), FitInfo("x", True, [0], [0, 1])), "2 objectives for 1"),
        (lambda model: (copy_network(model), FitInfo("x", True, [0], statistics={})), "cannot be saved"),
    ],
)
def test_invalid_result_names_the_learner(frame, build_result, message):
    learner = CopyingLearner(fit=lambda model, *_: build_result(model))
    with register_learner(learner), pytest.raises(ss.SepsetError, match=f"learner 'copy' returned .*{message}"):
        ss.fit(STUDENT, frame, method="copy")


def test_invalid_assessment_names_the_learner(frame):
    learner = CopyingLearner(assess=lambda *_: False)
    with register_learner(learner), pytest.raises(ss.SepsetError, match="'copy' must return None or Declined"):
        ss.fit(STUDENT, frame, method="copy")


def test_unconverged_learner_raises_with_its_model(frame):
    learner = CopyingLearner(fit=lambda model, *_: (copy_network(model), FitInfo("x", False, [-2, -1])))
    with register_learner(learner), pytest.raises(ss.NotConverged, match="in 1 iterations") as error:
        ss.fit(STUDENT, frame, method="copy")
    assert error.value.partial.fit_info.log_likelihood == -1


def test_learner_can_delegate(frame):
    def fit_with_em(model, data, settings):
        prior = settings.options.get("shrinkage")
        return toolkit.run_learner(model, data, settings._replace(method="em", prior=prior, requested_options=()))

    with register_learner(CopyingLearner(fit=fit_with_em)):
        assert ss.fit(STUDENT, frame, method="copy", shrinkage=7).fit_info == ss.fit(STUDENT, frame, 7).fit_info


def test_expectation_engine_rejects_invalid_arrays(frame):
    form = STUDENT.arrays
    data = TrainingData.from_input(STUDENT.domain, frame)
    settings = FitSettings(Options({}))
    for arguments in (
        (form, data.codes + 1, data.weights),
        (form, data.codes.T, data.weights),
        (form, data.codes / 1, data.weights),
        (form._replace(multipliers=2 * form.multipliers), data.codes, data.weights),
    ):
        with pytest.raises(ss.InvalidArgument, match=r"codes|multipliers"):
            toolkit.create_expectation_engine(*arguments, settings)
    engine = toolkit.create_expectation_engine(form, data.codes.astype(np.int64), data.weights, settings)
    assert engine.compute_counts(form.log_tables)[0] == pytest.approx(ss.infer(STUDENT).log_likelihood(frame).sum())
    with pytest.raises(ss.InvalidArgument, match="log_tables must have shape"):
        engine.compute_counts(form.log_tables[1:])


def test_fit_command_passes_names_of_plugins(frame, tmp_path):
    cases_path = str(tmp_path / "cases.csv")
    ss.write_cases(frame, cases_path)

    def run_command(*arguments):
        return CliRunner().invoke(main, ["fit", *arguments, cases_path, "-o", str(tmp_path / "out.sepset")]).output

    with register_learner(CopyingLearner()):
        assert "by copying" in run_command("student", "--method", "copy")
    assert "by EM with elimination" in run_command("student", "--backend", "elimination")
    assert "Saved" in run_command("--search", "chow-liu")
    assert "'bdeu'" in run_command("--score", "bdue")
    assert "at most one of MODEL" in run_command("student", "--test", "g-test")


def test_structural_em_gives_one_graph_with_either_method_of_the_learner(frame, monkeypatch):
    mixed_frame = frame.assign(x=(frame["G"].cat.codes + np.linspace(0, 1, 100)).mask(frame["D"].isna()))
    expected_edges = set(ss.learn_structure(mixed_frame).edges)
    monkeypatch.delattr("sepset_plugins.em.EMLearner.fit_tied_tables")
    assert set(ss.learn_structure(mixed_frame).edges) == expected_edges != set()
