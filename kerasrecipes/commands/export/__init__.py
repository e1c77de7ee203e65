"""Export a run to other runtimes, and verify the export against the run before publishing it."""
