"""Private. `export`: a model as one graph of torch ops."""
