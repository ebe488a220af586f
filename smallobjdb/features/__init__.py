"""Local feature extraction: SIFT keypoints and RMMH signatures."""
