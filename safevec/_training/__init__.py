"""What safevec does for an SB3 learner: ``RunCheckpoint`` and ``with_async_rollouts``."""
