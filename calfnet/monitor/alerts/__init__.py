"""Telling someone of a mount."""
