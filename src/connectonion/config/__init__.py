"""`.co/host.yaml`: its settings, and how it is read and edited."""
