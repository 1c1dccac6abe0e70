"""A model that is split over several devices. Each rank is a process, and the engine drives them from another."""
