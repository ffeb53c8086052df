"""The simulated news site that `rankd demo` runs."""
