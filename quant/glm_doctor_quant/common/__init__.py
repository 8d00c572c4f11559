"""What every layer needs: words in two languages, bytes to text, and the table of model families."""
