"""Everything that depends on an image's content or shape, all of it on the host."""
