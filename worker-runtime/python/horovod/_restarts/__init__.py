"""What a process does, before any framework is loaded, in a job that is restarted as a whole."""
