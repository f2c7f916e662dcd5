"""Turning received runs into the tensors that the trainer gets."""
