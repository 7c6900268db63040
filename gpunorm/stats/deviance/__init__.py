"""Each gene's deviance from the model in which it has the same share in every cell."""
