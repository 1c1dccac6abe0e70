"""Latency and throughput, as a caller that streams its requests sees them."""
