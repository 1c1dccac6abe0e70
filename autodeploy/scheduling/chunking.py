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


def whole_units(start: int, length: int, unit: int) -> int:
    """The length of a chunk that is cut back to end on a multiple of `unit`, if it reaches one."""
    return max(0, length - (start + length) % unit) or length


POLICIES = {
    "FIRST_COME_FIRST_SERVED": first_come_first_served,
    "EQUAL_PROGRESS": equal_progress,
    "FORCE_CHUNK": first_come_first_served,  # in whole units
}
