"""Local Ray, MLflow and SeaweedFS servers."""
