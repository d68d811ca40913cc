"""What one rank has: its place in the job, its collectives, its threads and its random seeds."""
