"""The mining paper's hash tables, sorted by runs of RMMH bits."""
