"""MPEG transport stream structure that PyAV does not expose: tables, clocks and stream changes.

FFmpeg probes only the first seconds of a file, but a broadcast capture changes midstream. One pass over the packet
headers finds the sections with constant parameters, and FFmpeg opens each as a separate file.
"""
