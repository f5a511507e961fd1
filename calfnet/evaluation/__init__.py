"""Accuracy and latency of a detector."""
