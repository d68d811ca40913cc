"""The command line, and what starts and watches a job on its hosts. Internal."""
