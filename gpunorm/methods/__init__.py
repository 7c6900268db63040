"""The normalization methods by name, and those that give more than a size factor."""
