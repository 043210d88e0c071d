"""Plumbing. Nothing here imports the top-level scripts."""
