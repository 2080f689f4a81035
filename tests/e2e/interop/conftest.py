from support.relays import relay, start_relay  # noqa: F401
