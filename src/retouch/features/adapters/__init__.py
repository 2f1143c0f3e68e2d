"""Adapters turn a source tensor into one with the shape that the model needs."""
