"""Engine connectors. Each imports its engine, so import the one you need."""
