"""Which rows a rank holds and which it visits: pure arithmetic, and the cursor that follows it."""
