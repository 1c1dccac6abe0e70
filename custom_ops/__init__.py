"""The ops that transforms put into a graph. Each has a torch reference, a fake and a CUDA path."""
