"""What `meshmq demo` shows, each part measured on real processes."""
