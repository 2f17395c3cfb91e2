"""Opens what earlier releases stored. It is imported only when such data turns up."""
