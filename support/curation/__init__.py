"""The stages of curate.py."""
