"""Answers "why did my write do nothing?" for a live model."""
