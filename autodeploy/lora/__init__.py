"""An adapter for each request: reading one, and keeping it in a slot of the device."""
