"""Exports and the runtimes that open them."""
