"""The compiler that runs a whole Loop or Scan as one kernel."""
