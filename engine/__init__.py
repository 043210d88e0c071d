"""The same passes as the plain path of model.py and rollout.py, faster: a prefix is run once for all its branches."""
