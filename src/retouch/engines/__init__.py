"""Engines compute values into targets. They are given checked tensors and know no names."""
