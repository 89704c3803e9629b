"""Algebra to symbolic graphs to tile programs: fusion, repairs, bounds, cost and targets."""
