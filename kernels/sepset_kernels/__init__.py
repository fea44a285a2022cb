"""Numba kernels, which read and write NumPy arrays. Provisional: names and signatures may change."""


class JitDisabledError(RuntimeError):
    """A kernel that only runs compiled was called while NUMBA_DISABLE_JIT is set."""
