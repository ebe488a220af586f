"""Segmented streams: local HLS playlists, DASH manifests, and the fragments of an MP4 file.

Each format is parsed into `Segment` records. `runs` groups those into ranges that one demuxer can read, and positions
them on the recording's timeline. FFmpeg never sees a playlist.
"""
