"""File and CSV I/O, process settings, hardware detection and progress output."""
