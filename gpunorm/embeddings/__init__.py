"""The embeddings, which share one kind of result and one way to store it and to place new cells."""
