"""The gRPC service, its wire format, and the connection to one server."""
