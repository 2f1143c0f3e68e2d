"""Changing the shapes of live tensors."""
