"""The generation loop, and the processes that run it."""
