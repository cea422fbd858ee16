"""Reading users' files of prompts, request logs and traces."""
