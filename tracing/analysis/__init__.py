"""Questions about a Program."""
