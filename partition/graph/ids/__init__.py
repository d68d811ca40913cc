"""The users' node IDs: who holds them, and how any worker finds the row of one."""
