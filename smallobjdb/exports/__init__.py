"""HTML reports, and exports to the file formats of other tools."""
