"""What a dataset was built from, so that an edit is noticed and the same dataset can be built again."""
