"""All that a Lab knows and does, with no widget in it."""
