"""Factor graphs, message passing, MCMC moves and local search, shared by the approximate backends."""
