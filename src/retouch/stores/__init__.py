"""Stores list, read and write tensors of their own kind: modules, mappings and files."""
