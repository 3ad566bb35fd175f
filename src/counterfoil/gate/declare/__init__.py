"""What `@effect` was given, checked and made ready to call."""
