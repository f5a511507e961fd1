"""Doing with fewer labels: choosing frames, proposing boxes, and learning from footage."""
