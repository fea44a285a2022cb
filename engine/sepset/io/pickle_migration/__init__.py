"""Opening the pickles of commit 9c57b96, which name its internal modules, classes and attributes.

This package is the only code that knows those names. It rebuilds each object through a public constructor or from
version 1 of the `.sepset` data, so later changes to internal names do not affect it.
"""

from typing import Any

from sepset.utils.files import FilePath


def migrate_pickle(path: FilePath) -> Any:
    """Load a pickle that commit 9c57b96 of Sepset wrote, and return its content in the present classes.

    The file is not changed. Pickle the result again, or save it with `ss.write`, to store it in a form that later
    releases open directly. As with `pickle.load`, a file can run arbitrary code, so open only those that you trust.

    Parameters
    ----------
    path : str or os.PathLike
        A file written by `pickle`, `cloudpickle` or `joblib`, which may be compressed. Models and estimators may be
        nested in other objects, such as a dict or a scikit-learn pipeline.

    Returns
    -------
    object
        The content of the pickle.

    Raises
    ------
    FormatError
        If the file is not a complete pickle, or holds an internal object that cannot be rebuilt.
    """
    from sepset.io.pickle_migration.unpickler import load_released_pickle

    return load_released_pickle(path)
