"""Each framework's conventions: SB3, Gymnasium, the pool, tensors."""
