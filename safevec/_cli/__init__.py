"""The ``safevec`` command."""
