"""Tests of conditional independence for discrete, continuous and mixed columns."""

from sepset.plugin import IndependenceStatistic, IndependenceTest, StructureData, hookimpl


class ChiSquareTest:
    """Pearson's chi-square test, for discrete columns.

    Its p-value is corrected for sparse tables, unless the option `correction` is False.
    """

    name = "chi-square"
    options = ("correction",)

    def run_test(self, data: StructureData, first: int, second: int, given: list[int]) -> IndependenceStatistic:
        """Test whether `first` and `second` are independent in each assignment of `given`."""
        from sepset_plugins.independence_tests.contingency import run_chi_square_test

        return run_chi_square_test(data, first, second, given)


class GTest:
    """The G-test of mutual information, for discrete columns."""

    name = "g-test"

    def run_test(self, data: StructureData, first: int, second: int, given: list[int]) -> IndependenceStatistic:
        """Test whether `first` and `second` are independent in each assignment of `given`."""
        from sepset_plugins.independence_tests.contingency import run_g_test

        return run_g_test(data, first, second, given)


class FisherZTest:
    """Fisher's z test of the partial correlation, for numeric columns."""

    name = "fisher-z"

    def run_test(self, data: StructureData, first: int, second: int, given: list[int]) -> IndependenceStatistic:
        """Test whether the residuals of `first` and `second`, each regressed on `given`, are uncorrelated."""
        from sepset_plugins.independence_tests.regression import run_fisher_z_test

        return run_fisher_z_test(data, first, second, given)


class LikelihoodRatioTest:
    """A likelihood-ratio test of linear or logistic regressions, for any mixture of columns."""

    name = "likelihood-ratio"

    def run_test(self, data: StructureData, first: int, second: int, given: list[int]) -> IndependenceStatistic:
        """Compare two nested regressions in each assignment of the discrete variables of `given`."""
        from sepset_plugins.independence_tests.likelihood_ratio import run_likelihood_ratio_test

        return run_likelihood_ratio_test(data, first, second, given)


@hookimpl
def sepset_independence_tests() -> list[IndependenceTest]:
    """Register the tests."""
    return [ChiSquareTest(), GTest(), FisherZTest(), LikelihoodRatioTest()]
