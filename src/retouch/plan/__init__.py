"""From names and a formula to a checked write, and the one path that carries it out."""
