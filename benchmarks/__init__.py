"""Speed and memory, beside other libraries. See docs/performance.md."""
