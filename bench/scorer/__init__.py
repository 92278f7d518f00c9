"""The float64 check of any solver's solution. It shares no code with gpusmo."""
