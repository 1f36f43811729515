"""From labelled files to a published version."""
