"""The first stage: TIK calls become a tree, with every check that can be made then."""
