"""Estimates, standard errors and convergence diagnostics from the draws of any sampler."""
