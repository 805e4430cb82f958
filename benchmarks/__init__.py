"""Comparisons behind docs/performance.md. Run them as `python -m benchmarks.NAME`."""
