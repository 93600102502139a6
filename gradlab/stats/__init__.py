"""Statistics, sketches and error maps of tensors, on the device that holds them."""
