"""The page logic, which knows nothing of the daemon: `perform` runs one verb on one `Tab` of a `Chromium`."""
