"""Solvers on arrays. Nothing here knows of frames, formulas or names."""
