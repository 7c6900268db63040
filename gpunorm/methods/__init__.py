"""The methods by name, and their stored fits."""
