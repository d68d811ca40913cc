"""What runs on each host: the agent, the server's process and the trainers' processes."""
