"""Plumbing: what any run needs, and no reader of the method does."""
