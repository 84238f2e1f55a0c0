"""What of the trainer's script and settings reaches a worker."""
