"""Frames worth labelling: sample, embed with DINO, cluster, and keep one frame of each cluster."""
