"""The checks: pure functions of HostFacts and JobRequirements that yield CheckMessages."""
