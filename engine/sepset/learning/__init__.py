"""Parameter estimation and structure learning."""
