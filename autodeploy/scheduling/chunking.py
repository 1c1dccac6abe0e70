"""How a step's spare tokens are divided among prompts. `wanted` is in arrival order, and so is the result."""


def first_come_first_served(wanted: list[int], budget: int) -> list[int]:
    lengths = []
    for length in wanted:
        lengths.append(min(length, budget))
        budget -= lengths[-1]
    return lengths


def equal_progress(wanted: list[int], budget: int) -> list[int]:
    """Equal parts. What a short prompt leaves over goes to the longer ones."""
    lengths = [0] * len(wanted)
    for served, index in enumerate(sorted(range(len(wanted)), key=wanted.__getitem__)):
        lengths[index] = min(wanted[index], budget // (len(wanted) - served))
        budget -= lengths[index]
    return lengths


POLICIES = {"FIRST_COME_FIRST_SERVED": first_come_first_served, "EQUAL_PROGRESS": equal_progress}
