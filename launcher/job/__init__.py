"""The launcher's side of a job: agents, servers, staging and restarts."""
