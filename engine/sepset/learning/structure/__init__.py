"""The execution of structure searches, scores and independence tests, which plugins provide."""
