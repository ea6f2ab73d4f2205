"""Principal components, classification and clustering."""
