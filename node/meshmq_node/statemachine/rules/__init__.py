"""What the site agrees on about rules: their parts, their counts, and the topics seen."""
