"""`findling transfer`: keypoints from labelled images to others, through a `context` store."""
