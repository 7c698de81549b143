"""For people: the analysis, the report and the command line."""
