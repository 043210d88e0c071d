"""Data sources to checked rows. Start at rows.py: sources.py gives it records, and the other files read their parts."""
