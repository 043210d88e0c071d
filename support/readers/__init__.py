"""Data files, folders and hub data sets, read into rows of one shape."""
