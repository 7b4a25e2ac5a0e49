"""What a run leaves on disk: schemas, the atomic store and provenance."""
