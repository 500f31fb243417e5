"""Several engines, on one host or many, through Ray Serve."""
