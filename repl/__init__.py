"""The query language and the prompt. Nothing here is public."""
