"""An HTTP server for a run or an export."""
