"""Each rule looks at one statement, and returns its message and fix if that is a mistake."""
