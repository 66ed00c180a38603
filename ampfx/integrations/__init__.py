"""ampfx inside other trainers. Each module here imports its library, which ampfx itself does not need."""

__all__: list[str] = []
