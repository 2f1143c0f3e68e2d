"""The command line: arguments, tables and progress. It starts without torch."""
