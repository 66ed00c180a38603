"""Private. Each of the step's operations three times: torch reference, Triton and CPU."""

__all__: list[str] = []
