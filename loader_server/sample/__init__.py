"""A sample and the types of its fields."""
