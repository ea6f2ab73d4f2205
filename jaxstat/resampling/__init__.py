"""Many refits of one model."""
