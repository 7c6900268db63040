"""The genes' variances against a trend on their means, as in scran."""
