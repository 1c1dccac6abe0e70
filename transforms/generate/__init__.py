"""Gather the ops that no pattern took into chains, each of which becomes one generated kernel."""
