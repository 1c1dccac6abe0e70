"""Read a reply into events as it is written, and hold it to a grammar."""
