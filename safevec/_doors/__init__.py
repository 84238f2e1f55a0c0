"""Each framework's conventions, translated to the engine."""
