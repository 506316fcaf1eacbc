"""The benchmark cases of each operation."""
