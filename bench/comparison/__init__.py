"""The measurements behind PERF.md."""
