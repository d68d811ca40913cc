"""Jobs whose trainers torchrun started. Rank 0 then does the launcher's work, and each host's first the agent's."""
