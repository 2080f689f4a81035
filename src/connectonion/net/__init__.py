"""Sockets: a blocking dialler for clients, and an asyncio WebSocket for hosts and relays."""
