"""What client and server agree on: messages, their bytes, addresses and keys. See PROTOCOL.md."""
