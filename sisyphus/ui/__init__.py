"""What users see: the terminal, the web page and the console."""
