"""The model's events beside an observer's log."""
