"""Linear layers, with the norms and activations that fuse into them."""
