"""Users' files -> rows -> prompts."""
