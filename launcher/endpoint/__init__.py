"""`graphshard endpoint`: a loaded model behind HTTP."""
