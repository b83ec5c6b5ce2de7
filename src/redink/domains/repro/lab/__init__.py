"""Running a repository in the sandbox. Test labels and expected values never enter it."""
