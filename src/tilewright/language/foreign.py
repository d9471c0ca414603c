"""Foreign calls."""

__all__: list[str] = []
