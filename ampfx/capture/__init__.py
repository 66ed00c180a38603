"""Private. From a module to fx graphs, and the scope for the code that no graph holds."""
