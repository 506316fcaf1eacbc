"""The coarse classes by which a token count enters a signature. Each class in use costs a probe, so they are few."""

FEW = 8
MANY = 256


def token_class(tokens: int) -> int | None:
    """The least of the bounds FEW and MANY that holds, or None. No tokens at all are left to XLA."""
    return next((bound for bound in (FEW, MANY) if 0 < tokens <= bound), None)


def example_tokens(max_tokens: int | None) -> int:
    """A count that falls in that class and fills no tile."""
    return 5 if max_tokens == FEW else 75 if max_tokens == MANY else MANY + 11
