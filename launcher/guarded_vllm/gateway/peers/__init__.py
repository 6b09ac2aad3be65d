"""Hand requests to other replicas while this instance has no ready engine."""
