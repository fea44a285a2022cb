"""Fitting a network that has a plugin's conditionals, which are known only through their methods."""
