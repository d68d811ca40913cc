"""Where rows come from: caches, buffers, scratch tables and learned embeddings."""
