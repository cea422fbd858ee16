"""Paceline on Ray Serve: the config, the deployments and the command line."""
