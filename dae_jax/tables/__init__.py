"""Table schemas: column types, number and date formats, missing values and streaming."""
