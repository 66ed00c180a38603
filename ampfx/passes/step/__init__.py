"""Private. The scaler's work as graphs, and the passes that fuse and lower them."""
