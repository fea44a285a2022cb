"""Small textbook models.

`student`, `misconception` and `voting` have the parameters in Koller and Friedman's Probabilistic Graphical
Models. `asia` is Lauritzen and Spiegelhalter's chest clinic.
"""

from sepset.models.bayesian import BayesianNetwork
from sepset.models.cpt import CPT
from sepset.models.factor import Factor
from sepset.models.markov import MarkovNetwork

__all__ = ["asia", "misconception", "sprinkler", "student", "voting"]


def student() -> BayesianNetwork:
    """Build Koller and Friedman's student network.

    Returns
    -------
    BayesianNetwork
        The variables D (a course's difficulty), I (a student's intelligence), G (grade), S (SAT score) and L (letter
        of reference).

    Examples
    --------
    >>> import sepset as ss
    >>> ss.examples.student().variables
    ('D', 'I', 'G', 'S', 'L')
    """
    grade_table = [[[0.3, 0.4, 0.3], [0.05, 0.25, 0.7]], [[0.9, 0.08, 0.02], [0.5, 0.3, 0.2]]]
    return BayesianNetwork(
        [
            CPT("D", ["d0", "d1"], [0.6, 0.4]),
            CPT("I", ["i0", "i1"], [0.7, 0.3]),
            CPT("G", ["g1", "g2", "g3"], grade_table, parents=["I", "D"]),
            CPT("S", ["s0", "s1"], [[0.95, 0.05], [0.2, 0.8]], parents=["I"]),
            CPT("L", ["l0", "l1"], [[0.1, 0.9], [0.4, 0.6], [0.99, 0.01]], parents=["G"]),
        ]
    )


def sprinkler() -> BayesianNetwork:
    """Build the sprinkler network, in which rain and a sprinkler are competing explanations of wet grass.

    Returns
    -------
    BayesianNetwork
        The variables Cloudy, Sprinkler, Rain and Wet, each with the labels "no" and "yes".
    """
    states = ["no", "yes"]
    wet_table = [[[1.0, 0.0], [0.1, 0.9]], [[0.1, 0.9], [0.01, 0.99]]]
    return BayesianNetwork(
        [
            CPT("Cloudy", states, [0.5, 0.5]),
            CPT("Sprinkler", states, [[0.5, 0.5], [0.9, 0.1]], parents=["Cloudy"]),
            CPT("Rain", states, [[0.8, 0.2], [0.2, 0.8]], parents=["Cloudy"]),
            CPT("Wet", states, wet_table, parents=["Sprinkler", "Rain"]),
        ]
    )


def asia() -> BayesianNetwork:
    """Build Lauritzen and Spiegelhalter's chest clinic network, which diagnoses the cause of dyspnea.

    Returns
    -------
    BayesianNetwork
        The variables asia, tub, smoke, lung, bronc, either, xray and dysp, each with the labels "yes" and "no".
    """
    states = ["yes", "no"]
    dyspnea_table = [[[0.9, 0.1], [0.8, 0.2]], [[0.7, 0.3], [0.1, 0.9]]]
    return BayesianNetwork(
        [
            CPT("asia", states, [0.01, 0.99]),
            CPT("tub", states, [[0.05, 0.95], [0.01, 0.99]], parents=["asia"]),
            CPT("smoke", states, [0.5, 0.5]),
            CPT("lung", states, [[0.1, 0.9], [0.01, 0.99]], parents=["smoke"]),
            CPT("bronc", states, [[0.6, 0.4], [0.3, 0.7]], parents=["smoke"]),
            CPT("either", states, [[[1, 0], [1, 0]], [[1, 0], [0, 1]]], parents=["lung", "tub"]),
            CPT("xray", states, [[0.98, 0.02], [0.05, 0.95]], parents=["either"]),
            CPT("dysp", states, dyspnea_table, parents=["bronc", "either"]),
        ]
    )


def misconception() -> MarkovNetwork:
    """Build Koller and Friedman's misconception network, of four students who study in pairs.

    Returns
    -------
    MarkovNetwork
        A cycle of the variables A, B, C and D, each with the labels 0 and 1.
    """
    return MarkovNetwork(
        [
            Factor(["A", "B"], [[30, 5], [1, 10]]),
            Factor(["B", "C"], [[100, 1], [1, 100]]),
            Factor(["C", "D"], [[1, 100], [100, 1]]),
            Factor(["D", "A"], [[100, 1], [1, 100]]),
        ]
    )


def voting() -> MarkovNetwork:
    """Build the voting network, of four friends who each tend to vote like their two neighbors.

    Returns
    -------
    MarkovNetwork
        A cycle of the variables A, B, C and D, each with the labels 0 and 1.
    """
    return MarkovNetwork([Factor(list(pair), [[5, 1], [1, 10]]) for pair in ("AB", "BC", "CD", "DA")])
