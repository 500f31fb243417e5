"""What models compute: pure JAX functions over dataclasses. No MLIR and no files."""
