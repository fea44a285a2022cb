"""Parameter estimation: EM, gradient fits and pseudo-likelihood."""
