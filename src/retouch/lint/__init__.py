"""Finds lost weight writes in source code, which it never imports or runs."""
