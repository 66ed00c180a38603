"""Private. Passes that replace hand-written maths by torch's op, before any dtype is chosen."""
