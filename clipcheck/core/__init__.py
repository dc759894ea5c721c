"""What every layer shares: records, layouts, geometry, floats, bounds and the reference. It imports no torch."""
