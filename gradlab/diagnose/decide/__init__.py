"""From facts to findings: which steps are at fault, and by which cause."""
