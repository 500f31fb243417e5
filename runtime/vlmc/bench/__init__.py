"""What `vlmc bench` measures."""
