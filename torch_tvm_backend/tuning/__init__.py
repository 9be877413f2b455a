"""Building, checking and timing candidates, and remembering the results."""
