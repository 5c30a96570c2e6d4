"""The optimization methods, one to a file."""
