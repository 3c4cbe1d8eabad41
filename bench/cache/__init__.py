"""What scheduling for the prefix cache gains on self-hosted servers."""
