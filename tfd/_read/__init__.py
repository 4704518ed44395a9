"""Reading records: by position through tables and views, or in order through scans."""
