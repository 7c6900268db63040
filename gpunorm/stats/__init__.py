"""Statistics of any view: sums by group, moments, covariance and principal components."""
