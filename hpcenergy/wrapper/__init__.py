"""What prepares a launch and supervises it."""
