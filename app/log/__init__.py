"""The service's copy of each workspace's log: its ingestion, its index and its followers."""
