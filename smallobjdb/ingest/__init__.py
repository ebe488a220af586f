"""The ingest pipeline: inputs -> plans -> steps and tasks -> runs -> batches -> commits."""
