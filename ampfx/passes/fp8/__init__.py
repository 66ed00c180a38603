"""Private. The option `fp8`: which products get it, and their rewrite."""
