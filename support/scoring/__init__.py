"""Captions and answers to figures: metrics, intervals and tables."""
