"""Results as text, as pages and in other tools' formats."""
