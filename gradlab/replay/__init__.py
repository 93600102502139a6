"""A private copy of the model, and replays of its recorded calls."""
