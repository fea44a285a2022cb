"""Computation on Bayesian networks through the log densities and draws of their conditionals, for inference and EM."""
