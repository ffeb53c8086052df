"""The feature store on Redis or Valkey, on one server or a cluster."""
