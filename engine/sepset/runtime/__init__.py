"""Options, budgets, progress, threads and executors."""
