"""Elimination orders, contraction plans and their execution, shared by the exact backends."""
