"""Recipes, stages and the search on Ray Tune and Optuna."""
