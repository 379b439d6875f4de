"""The second stage: for one call signature, the tree becomes a Program."""
