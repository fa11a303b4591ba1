"""How the nodes of one task find each other, and notice when one is gone."""
