"""File plumbing: text, images, video, safe outputs and notices. It knows nothing of labels."""
