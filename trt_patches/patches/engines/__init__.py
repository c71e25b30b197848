"""Partitioning, building and running engines."""
