"""The graph server, its kernels, and the client that routes requests to parts. Internal."""
