"""Each kind of model has an engine, which turns queued requests into events, one short step at a time."""
