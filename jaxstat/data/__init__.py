"""From frames, formulas and arrays to checked numbers."""
