"""Private. `diagnose`: where half first leaves fp32."""
