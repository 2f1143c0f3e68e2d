"""Keeps part of a tensor bit-identical while an optimizer trains the rest."""
