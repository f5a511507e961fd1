"""From boxes to tracks, bouts, mounts and time budgets."""
