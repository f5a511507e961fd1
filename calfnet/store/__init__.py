"""Objects in a folder or S3, and MLflow's tracking and registry."""
