"""Record a run: its calls, their tensors, and the gradients that backward really produced."""
