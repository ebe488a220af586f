"""Input decoding: pictures, videos, directories, manifests and times."""
