"""Building, checking, timing and remembering candidates."""
