"""`skip_padding`: a second form of a lowered graph, which leaves out the tokens that no query sees."""
