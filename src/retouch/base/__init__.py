"""What every layer uses: errors, names, tables and torch's private names."""
