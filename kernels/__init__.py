"""Everything Pallas: grids, block specs, memory spaces and the plan. Internal."""
