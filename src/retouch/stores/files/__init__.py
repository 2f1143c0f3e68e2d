"""Checkpoint files as stores. Reading safetensors headers needs no torch."""
