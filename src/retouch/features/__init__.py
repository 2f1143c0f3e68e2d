"""What users call, each composed from views and plans."""
