"""From a source to a store: the load pipeline, its budget, and where the rows are placed."""
