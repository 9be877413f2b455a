"""The kinds of step, one folder for each."""
