"""The verbs that act on a page. They know nothing of the daemon: `perform` runs one on one `Tab`."""
