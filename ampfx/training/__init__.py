"""Private. The scaler, master weights, optimizers and ranks."""

__all__: list[str] = []
