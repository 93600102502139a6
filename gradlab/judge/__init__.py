"""Judge each layer of a run: measure, decide, explain."""
