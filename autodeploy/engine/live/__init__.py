"""A running model that changes: new weights in place, and sleep that gives the GPU's memory back."""
