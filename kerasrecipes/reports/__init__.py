"""The HTML pages of runs, benchmarks and audits."""
