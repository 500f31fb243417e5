"""The ways of cutting an image into the tiles that a tower takes. Each is one file."""
