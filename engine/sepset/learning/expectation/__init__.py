"""The E-step: expected sufficient statistics under missing values."""
