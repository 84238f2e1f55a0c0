"""The public classes. Each follows one framework's conventions, and leaves the work to an engine."""
