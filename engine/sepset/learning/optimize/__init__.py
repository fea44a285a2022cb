"""Numerical optimizers and their convergence tests."""
