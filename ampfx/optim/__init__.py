"""Private. The scaler: backward, the graphs of a step, update rules, half weights, and ranks."""
