"""Checking and merging labelled images."""
