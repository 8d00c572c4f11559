"""Reports for people: as text, and as Markdown for pasting in public."""
