"""The design matrix: its blocks of rows, its gaps, and where its columns sit."""
