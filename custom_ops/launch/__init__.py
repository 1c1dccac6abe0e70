"""How ops are defined, and how their kernels are compiled and launched."""
