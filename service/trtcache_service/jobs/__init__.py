"""Running each job exactly once, on this machine (local/) or on a farm (farm/)."""
