"""The only code that knows a run folder's paths, schemas and keys."""
