"""Device buffers, CUDA graphs and sampling."""
