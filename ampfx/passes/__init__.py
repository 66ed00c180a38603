"""Private. Graph to graph, one pass a file; `_pipeline` orders them."""
