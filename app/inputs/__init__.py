"""A target's context in the log, and the inputs that judges read, which are built from it."""
