"""What to tell the user of findings that stand. Nothing here changes a decision."""
