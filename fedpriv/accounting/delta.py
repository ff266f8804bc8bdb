"""Whether a δ is small enough to mean anything."""

_LARGEST_SOUND = 1e-3


def weak_delta(delta: float, people: int | None = None) -> str | None:
    """The caveat for a δ so large that publishing some people's data outright would meet it."""
    if delta <= _LARGEST_SOUND and delta * (people or 0) < 1:
        return None
    return (
        f"δ = {delta:g} is too large: publishing each person's data outright with that probability "
        "would meet it. Choose a δ well below one over the number of people."
    )
