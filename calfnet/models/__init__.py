"""Architectures and the weights file."""
