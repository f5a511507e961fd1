"""Channel scores, budgets, the cut and the refit."""
