"""One `TargetBackend` for each file format of the full-integer targets."""
