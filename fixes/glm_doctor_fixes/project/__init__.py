"""What a finder may ask about the files of a project other than the few whose trees it is given."""
