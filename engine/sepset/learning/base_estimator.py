"""The base class of Sepset's scikit-learn estimators."""

import copy
import warnings
from typing import Any, Self, SupportsIndex

from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning

from sepset.io.pickling import IS_PICKLING, build_reduction, collect_pickle_data
from sepset.runtime.options import Options


class SepsetEstimator(BaseEstimator):  # type: ignore[misc]
    """An estimator whose `executor` and `device` a clone shares, and a pickle or a file omits."""

    executor: Any = None
    max_iter: Any
    tol: float

    def __sklearn_clone__(self) -> Self:
        clone: Self = BaseEstimator.__sklearn_clone__(copy.copy(self))
        clone.executor = self.executor
        return clone

    def __copy__(self) -> Self:
        duplicate: Self = object.__new__(type(self))
        duplicate.__setstate__(self.__getstate__())
        return duplicate

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        package_name, _, module_path = type(self).__module__.partition(".")
        if package_name != "sepset":  # only a subclass knows which private attributes it needs
            return super().__reduce_ex__(protocol)
        # Private attributes are rebuilt from the data. A name that the class defines is a cached property.
        attributes = {
            name: value
            for name, value in self.__getstate__().items()
            if name == "_metadata_request" or not (name.startswith("_") or hasattr(type(self), name))
        }
        if not hasattr(self, "n_iter_"):
            public_path = f"sepset.{module_path.partition('.')[0]}:{type(self).__name__}"
            return build_reduction({"constructor": public_path, "attributes": attributes})
        with collect_pickle_data():
            return build_reduction({"data": self.to_data(), "attributes": attributes})

    def __getstate__(self) -> dict[str, Any]:
        return dict(super().__getstate__(), executor=None)

    def _build_fit_options(self, **overrides: Any) -> Options:
        """Return the options of a fit, from the estimator's parameters and `overrides`."""
        return Options({"iterations": self.max_iter, "tolerance": self.tol, "executor": self.executor, **overrides})

    def _get_stored_parameters(self) -> dict[str, Any]:
        """Return the constructor parameters that a file stores. A pickle has them as attributes instead."""
        if IS_PICKLING.get():
            return {}
        parameters = self.get_params(deep=False)
        return {name: value for name, value in parameters.items() if name not in ("executor", "device")}

    def _warn_nonconvergence(self, iteration_count: int) -> None:
        """Issue a `ConvergenceWarning`. It must be called from `fit`, whose caller the warning names."""
        message = f"The fit has not converged in {iteration_count:,} iterations. Raise max_iter."
        warnings.warn(message, ConvergenceWarning, stacklevel=3)
