"""Formula nodes, the table of operations, and what can be known without any tensor."""
