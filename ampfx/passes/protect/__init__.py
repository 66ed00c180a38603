"""Private. Passes that keep fragile maths in fp32."""
