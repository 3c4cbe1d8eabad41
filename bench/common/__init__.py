"""What several benchmarks share: prompts, a static upstream, and ways to start servers."""
