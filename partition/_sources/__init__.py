"""Where rows come from: files and objects, read only where asked."""
