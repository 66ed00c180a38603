"""Private. The scaler: backward, planning and running a step, optimizer hooks, and ranks."""
