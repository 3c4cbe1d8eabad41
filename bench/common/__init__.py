"""What several benchmarks share: texts, prompts, a static upstream, and ways to start servers."""
