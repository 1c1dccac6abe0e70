"""The ops that drafters and their verifier need."""
