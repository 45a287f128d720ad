"""The server and batch jobs on a Ray cluster, which does all the scheduling and transport."""
