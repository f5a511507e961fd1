"""Recordings, cameras and near-duplicates, and splits that keep them apart."""
