"""The measures of `highly_variable_genes`. Each gives a table with a row a gene."""
