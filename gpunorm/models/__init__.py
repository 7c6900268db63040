"""The methods that give more than a size factor, each in a folder or a file of its own."""
