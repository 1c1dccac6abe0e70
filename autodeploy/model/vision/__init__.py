"""An image-text model up to its decoder: the processor, the tower, and what the decoder is given for a picture."""
