"""A host's tools in agent frameworks. Each module needs the extra that is named after its framework."""
