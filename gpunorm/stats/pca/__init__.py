"""Principal components of any view, whose values are never held whole."""
