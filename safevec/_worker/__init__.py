"""What runs in a worker: building environments and answering calls."""
